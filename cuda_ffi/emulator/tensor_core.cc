#include "cuda_ffi/emulator/tensor_core.h"

#include "common_ffi/float16.h"

namespace jaxattn::emulator {
namespace {

// Adjacent columns of one row of the result.
using Row = float __attribute__((vector_size(16)));
using RowBits = int __attribute__((vector_size(16)));
constexpr int kRowLanes = 4;

float element(Dtype type, u32 word, int half) {
  if (type == Dtype::kFloat32) return bit_cast<float>(word & 0xffffe000u);
  const u32 bits = word >> (16 * half) & 0xffffu;
  return type == Dtype::kBfloat16 ? from_bfloat16<float>(bits) : from_float16<float>(bits);
}

// Adds as an A100 does: exact products are aligned to the largest term and truncated to 25 bits,
// and their sum is truncated to 24.
template <int kTerms>
Row truncated_sum(const Row (&terms)[kTerms]) {
  RowBits exponent = {};
  Row plain = {};
  for (const Row& term : terms) {
    exponent = greater(exponent, bit_cast<RowBits>(term) >> 23 & 0xff);
    plain += term;
  }
  const RowBits unit = greater(exponent - 24, RowBits{} + 1);
  const Row per_unit = bit_cast<Row>((254 - unit) << 23);
  RowBits units = {};
  for (const Row& term : terms) {
    units += __builtin_convertvector(exponent == 0xff ? Row{} : term * per_unit, RowBits);
  }
  const Row rounded = __builtin_convertvector(units, Row);
  const RowBits back = __builtin_convertvector(rounded, RowBits);
  const RowBits rounded_away = units < 0 ? back < units : back > units;  // -1 where true.
  const Row sum =
      bit_cast<Row>(bit_cast<RowBits>(rounded) + rounded_away) * bit_cast<Row>(unit << 23);
  return exponent == 0xff ? plain : sum;
}

// kPacked elements share a register. The layouts are those of the PTX manual.
template <int kPacked, int kHalves = 2>
void multiply_accumulate(Dtype type, MmaRegisters (&lanes)[kWarpSize]) {
  constexpr int kHalfDepth = 4 * kPacked;
  float a[16][2 * kHalfDepth];
  Row b[2 * kHalfDepth][8 / kRowLanes], c[16][8 / kRowLanes];
  const auto for_each_sum = [&](auto visit) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int i = 0; i < 4; ++i)
        visit(lanes[lane].c[i], lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2);
    }
  };
  for_each_sum([&](float sum, int m, int n) { c[m][n / kRowLanes][n % kRowLanes] = sum; });
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int half = 0; half < kPacked; ++half) {
      const int quad = lane / 4, k = lane % 4 * kPacked + half;
      for (int i = 0; i < 4; ++i)
        a[quad + i % 2 * 8][k + i / 2 * kHalfDepth] = element(type, lanes[lane].a[i], half);
      for (int i = 0; i < 2; ++i) {
        b[k + i * kHalfDepth][quad / kRowLanes][quad % kRowLanes] =
            element(type, lanes[lane].b[i], half);
      }
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int n = 0; n < 8 / kRowLanes; ++n) {
      for (int first = 0; first < kHalves * kHalfDepth; first += kHalfDepth) {
        Row terms[kHalfDepth + 1];
        for (int k = 0; k < kHalfDepth; ++k) terms[k] = a[m][first + k] * b[first + k][n];
        terms[kHalfDepth] = c[m][n];
        c[m][n] = truncated_sum(terms);
      }
    }
  }
  for_each_sum([&](float& sum, int m, int n) { sum = c[m][n / kRowLanes][n % kRowLanes]; });
}

}  // namespace

void multiply_accumulate(Dtype type, MmaRegisters (&lanes)[kWarpSize]) {
  if (type == Dtype::kFloat32)
    multiply_accumulate<1>(type, lanes);
  else
    multiply_accumulate<2>(type, lanes);
}

void multiply_accumulate_m16n8k8(MmaRegisters (&lanes)[kWarpSize]) {
  multiply_accumulate<2, 1>(Dtype::kFloat16, lanes);
}

void distribute_matrices(const u16 (&rows)[kWarpSize][8], bool transposed,
                         u32 (&lanes)[kWarpSize][4]) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto at = [&](int row, int column) -> u32 {
        return transposed ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
      };
      lanes[lane][matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

void collect_matrices(const u32 (&lanes)[kWarpSize][4], u16 (&rows)[kWarpSize][8]) {
  for (int row = 0; row < kWarpSize; ++row) {
    for (int column = 0; column < 8; ++column)
      rows[row][column] = lanes[row % 8 * 4 + column / 2][row / 8] >> (column % 2 * 16);
  }
}

}  // namespace jaxattn::emulator
