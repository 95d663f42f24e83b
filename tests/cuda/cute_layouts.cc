// Lays out each instruction's inputs as CuTe describes them, runs the emulator's version of it, and
// checks the result against CuTe's layout too. Prints the number of mismatches for each.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <cute/tensor.hpp>

#include "common_ffi/float16.h"
#include "cuda_ffi/emulator/tensor_core.h"

using namespace jaxattn;
using namespace jaxattn::emulator;

// Small integers keep every product and sum exact.
float small_integer() { return static_cast<float>(std::rand() % 31 - 15); }

template <class Layout>
void scatter(Dtype type, const float* matrix, int lane, u32* registers) {
  for (int value = 0; value < cute::size<1>(Layout()); ++value) {
    const float x = matrix[Layout()(lane, value)];
    if (type == Dtype::kFloat32) {
      registers[value] = bit_cast<u32>(x);
    } else {
      registers[value / 2] |= (type == Dtype::kBfloat16 ? to_bfloat16<u32>(x) : to_float16<u32>(x))
                              << (value % 2 * 16);
    }
  }
}

template <class Instruction>
int mma_mismatches(Dtype type) {
  using Traits = cute::MMA_Traits<Instruction>;
  using CLayout = typename Traits::CLayout;
  constexpr int kDepth = cute::size<2>(typename Traits::Shape_MNK());
  // CuTe counts down the columns of A (M x K), B (N x K) and C (M x N).
  float a[16 * kDepth], b[8 * kDepth], c[16 * 8];
  for (float& x : a) x = small_integer();
  for (float& x : b) x = small_integer();
  for (float& x : c) x = small_integer();
  MmaRegisters lanes[kWarpSize] = {};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    scatter<typename Traits::ALayout>(type, a, lane, lanes[lane].a);
    scatter<typename Traits::BLayout>(type, b, lane, lanes[lane].b);
    for (int value = 0; value < 4; ++value) lanes[lane].c[value] = c[CLayout()(lane, value)];
  }
  if (type == Dtype::kFloat16 && kDepth == 8)
    multiply_accumulate_m16n8k8(lanes);
  else
    multiply_accumulate(type, lanes);

  int mismatches = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int value = 0; value < 4; ++value) {
      const int at = CLayout()(lane, value);
      float expected = c[at];
      for (int k = 0; k < kDepth; ++k) expected += a[at % 16 + 16 * k] * b[at / 16 + 8 * k];
      mismatches += lanes[lane].c[value] != expected;
    }
  }
  return mismatches;
}

template <class Instruction>
int ldmatrix_mismatches(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  // Both layouts map (lane, bit) to one numbering of bits. An element holds its own number.
  u16 rows[kWarpSize][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < 8; ++i) rows[lane][i] = typename Traits::SrcLayout()(lane, 16 * i);
  }
  u32 lanes[kWarpSize][4];
  distribute_matrices(rows, transposed, lanes);
  int mismatches = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const int element = lanes[lane][i / 2] >> (i % 2 * 16) & 0xffff;
      mismatches += element != typename Traits::DstLayout()(lane, 16 * i);
    }
  }
  return mismatches;
}

int stmatrix_mismatches() {
  using Traits = cute::Copy_Traits<cute::SM90_U32x4_STSM_N>;
  u32 lanes[kWarpSize][4] = {};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < 8; ++i)
      lanes[lane][i / 2] |= Traits::SrcLayout()(lane, 16 * i) << (i % 2 * 16);
  }
  u16 rows[kWarpSize][8];
  collect_matrices(lanes, rows);
  int mismatches = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < 8; ++i) mismatches += rows[lane][i] != Traits::DstLayout()(lane, 16 * i);
  }
  return mismatches;
}

int main() {
  using namespace cute;
  std::printf("f16 %d\n", mma_mismatches<SM80_16x8x16_F32F16F16F32_TN>(Dtype::kFloat16));
  std::printf("bf16 %d\n", mma_mismatches<SM80_16x8x16_F32BF16BF16F32_TN>(Dtype::kBfloat16));
  std::printf("tf32 %d\n", mma_mismatches<SM80_16x8x8_F32TF32TF32F32_TN>(Dtype::kFloat32));
  std::printf("ldmatrix %d\n", ldmatrix_mismatches<SM75_U32x4_LDSM_N>(false));
  std::printf("ldmatrix.trans %d\n", ldmatrix_mismatches<SM75_U16x8_LDSM_T>(true));
  std::printf("stmatrix %d\n", stmatrix_mismatches());
  std::printf("turing %d\n", mma_mismatches<SM75_16x8x8_F32F16F16F32_TN>(Dtype::kFloat16));
  std::printf("wrong_on_purpose %d\n", ldmatrix_mismatches<SM75_U16x8_LDSM_T>(false));
}
