// Compares our swizzled tiles, our descriptors and the emulator's wgmma with CuTe's. Prints the
// number of mismatches for each operand layout and each instruction that the Hopper kernels use.
#include <cstdio>
#include <cstdlib>

#include "cuda_ffi/emulator/wgmma_product.h"

// With these two, CuTe makes descriptors on the host, for addresses in this array.
alignas(1024) jaxattn::u16 shared_memory[1 << 16];
#define CUTE_CVTA_GENERIC_TO_SHARED_ACTIVATED 1
size_t __cvta_generic_to_shared(const void* at) {
  return static_cast<const char*>(at) - reinterpret_cast<const char*>(shared_memory);
}

#include <cute/tensor.hpp>

#include "common_ffi/float16.h"

using namespace jaxattn;
using namespace jaxattn::emulator;
namespace gmma = cute::SM90::GMMA;
using cute::Int;

// A [kRows][kColumns] tile, as CuTe indexes an operand: by M or N, and then by K.
template <Major kMajor, int kRows, int kColumns>
auto cute_tile(u32 address) {
  const auto start = cute::make_smem_ptr(shared_memory + address / 2);
  if constexpr (kMajor == Major::kK) {
    return cute::make_tensor(start, cute::tile_to_shape(gmma::Layout_K_SW128_Atom<u16>(),
                                                        cute::Shape<Int<kRows>, Int<kColumns>>()));
  } else {
    return cute::make_tensor(start, cute::tile_to_shape(gmma::Layout_MN_SW128_Atom<u16>(),
                                                        cute::Shape<Int<kColumns>, Int<kRows>>(),
                                                        cute::Step<Int<2>, Int<1>>()));
  }
}

template <Major kMajor, class Part>
SharedOperand cute_operand(const Part& part) {
  constexpr auto kCuteMajor = kMajor == Major::kK ? gmma::Major::K : gmma::Major::MN;
  return {gmma::make_gmma_desc<kCuteMajor>(part).desc_, kMajor};
}

template <int kWidth, class Tile>
auto part_of(Tile tile, int slice, int step) {
  return cute::local_tile(tile, cute::Shape<Int<kWidth>, Int<16>>(), cute::make_coord(slice, step));
}

template <Major kMajor, int kRows, int kColumns, int kWidth>
void check_layout() {
  constexpr u32 kAddress = 5 * 1024;
  constexpr bool kByRows = kMajor == Major::kK;
  const auto our_address = [](int index, int depth) {
    return kAddress +
           SwizzledLayout<kRows>::offset(kByRows ? index : depth, kByRows ? depth : index);
  };
  const auto tile = cute_tile<kMajor, kRows, kColumns>(kAddress);
  int mismatches = 0;
  for (int slice = 0; slice < cute::size<0>(tile) / kWidth; ++slice) {
    for (int step = 0; step < cute::size<1>(tile) / 16; ++step) {
      const auto part = part_of<kWidth>(tile, slice, step);
      const SharedOperand operand = cute_operand<kMajor>(part);
      const auto ours =
          Descriptor<kMajor>::template of<kRows, kWidth>(our_address(slice * kWidth, 0));
      mismatches += ours.template advanced<kRows>(step).bits() != operand.descriptor;
      for (int index = 0; index < kWidth; ++index) {
        for (int depth = 0; depth < 16; ++depth) {
          const u32 address = __cvta_generic_to_shared(&part(index, depth));
          mismatches += address != our_address(slice * kWidth + index, 16 * step + depth);
          mismatches += address != element_address(operand, index, depth);
        }
      }
    }
  }
  std::printf("%s:%dx%d:%d %d\n", kByRows ? "K" : "MN", kRows, kColumns, kWidth, mismatches);
}

// Small integers keep every product and sum exact.
float small_integer() { return static_cast<float>(std::rand() % 31 - 15); }

template <Major kA, Major kB, int kColumns>
void check_product(const char* name, bool a_in_registers, bool swap_majors = false) {
  for (u16& x : shared_memory) x = to_float16<u32>(small_integer());
  const auto a = part_of<64>(cute_tile<kA, 128, 128>(0), 1, 5);
  const auto b = part_of<kColumns>(cute_tile<kB, 128, 128>(1 << 15), 0, 6);
  Wgmma instruction = {Dtype::kFloat16, kColumns, cute_operand<kA>(a), cute_operand<kB>(b), true};
  if (swap_majors) instruction.b.major = Major::kK;
  const auto value = [](u16 bits) { return from_float16<float, u32>(bits); };
  int mismatches = 0;
  for (int warp = 0; warp < 4; ++warp) {
    // CuTe counts down the columns of A (64 x 16) and C (64 x N). A sum starts as its own number.
    const auto place = [&](int lane, int n) -> int {
      return gmma::CLayout_64xN<kColumns>()(32 * warp + lane, n);
    };
    u32 a_registers[kWarpSize][4] = {};
    float sums[kWarpSize][kColumns / 2];
    WgmmaRegisters lanes[kWarpSize];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int n = 0; n < 8; ++n) {
        const int at = gmma::ALayout_64x16()(32 * warp + lane, n);
        a_registers[lane][n / 2] |= u32{a(at % 64, at / 64)} << (n % 2 * 16);
      }
      for (int n = 0; n < kColumns / 2; ++n) sums[lane][n] = place(lane, n);
      lanes[lane] = {sums[lane], a_in_registers ? a_registers[lane] : nullptr};
    }
    multiply_accumulate(instruction, warp, [](u32 at) { return shared_memory + at / 2; }, lanes);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int n = 0; n < kColumns / 2; ++n) {
        const int at = place(lane, n);
        float expected = at;
        for (int k = 0; k < 16; ++k) expected += value(a(at % 64, k)) * value(b(at / 64, k));
        mismatches += sums[lane][n] != expected;
      }
    }
  }
  std::printf("%s %d\n", name, mismatches);
}

template <Major kMajor, int kRows, int kColumns>
void check_widths() {
  check_layout<kMajor, kRows, kColumns, 64>();
  if constexpr ((kMajor == Major::kK ? kRows : kColumns) == 128)
    check_layout<kMajor, kRows, kColumns, 128>();
}

template <int kRows, int kColumns>
void check_tile() {
  check_widths<Major::kK, kRows, kColumns>();
  check_widths<Major::kMN, kRows, kColumns>();
}

int main() {
  check_tile<64, 64>();
  check_tile<64, 128>();
  check_tile<128, 64>();
  check_tile<128, 128>();
  check_product<Major::kK, Major::kK, 128>("dot_products", false);
  check_product<Major::kK, Major::kMN, 128>("weighted_rows", true);
  check_product<Major::kMN, Major::kMN, 64>("transposed_product", false);
  check_product<Major::kMN, Major::kMN, 64>("wrong_on_purpose", false, true);
}
