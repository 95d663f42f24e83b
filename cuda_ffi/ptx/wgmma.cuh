// The PTX that only Hopper (sm_90a) has. A warpgroup is four warps, which must all make the same
// calls. emulator/wgmma.cuh has the same interface for the host. ptx.cuh includes this file.
#pragma once

#include "cuda_ffi/ptx/descriptor.h"

namespace jaxattn::ptx {

// The inverse of load_matrices.
JAXATTN_INLINE void store_matrices(u32 row, const u32 (&from)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
      : "memory");
}

// wgmma reads shared memory through the async proxy. It sees a thread's stores and finished copies
// only after that thread has called this, and then passed a barrier.
JAXATTN_INLINE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The compiler assumes that wgmma is synchronous. This keeps it from moving these registers' reads
// and writes across a fence or a wait.
template <int kBlocks>
JAXATTN_INLINE void pin(float (&registers)[kBlocks][4]) {
  JAXATTN_UNROLL
  for (int n = 0; n < 4 * kBlocks; ++n) asm volatile("" : "+f"(registers[n / 4][n % 4])::"memory");
}

template <int kBlocks>
JAXATTN_INLINE void pin(u32 (&registers)[kBlocks][4]) {
  JAXATTN_UNROLL
  for (int n = 0; n < 4 * kBlocks; ++n) asm volatile("" : "+r"(registers[n / 4][n % 4])::"memory");
}

// Call this after a thread's last access to these registers, and before the products that use them.
template <class... Registers>
JAXATTN_INLINE void wgmma_fence(Registers&... registers) {
  (pin(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Makes a group of the products that were started since the last commit.
JAXATTN_INLINE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest kPending groups. `sums` are the accumulators that this completes.
template <int kPending, class... Sums>
JAXATTN_INLINE void wgmma_wait(Sums&... sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(sums), ...);
}

// clang-format off
#define JAXATTN_4_SUMS(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define JAXATTN_16_SUMS(n) \
  JAXATTN_4_SUMS(n), JAXATTN_4_SUMS(n + 1), JAXATTN_4_SUMS(n + 2), JAXATTN_4_SUMS(n + 3)
#define JAXATTN_SUMS_64 JAXATTN_16_SUMS(0), JAXATTN_16_SUMS(4)
#define JAXATTN_SUMS_128 JAXATTN_SUMS_64, JAXATTN_16_SUMS(8), JAXATTN_16_SUMS(12)
#define JAXATTN_NUMBERS_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define JAXATTN_NUMBERS_128 JAXATTN_NUMBERS_64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// `flag` is the number of the first input, `accumulate`. `rest` follows the sums in the instruction.
#define JAXATTN_WGMMA_OF(type, n, flag, rest, ...) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; " \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" JAXATTN_NUMBERS_##n "}, " rest "; }" \
               : JAXATTN_SUMS_##n : "r"(int{accumulate}), __VA_ARGS__)
#define JAXATTN_WGMMA(n, ...) \
  if constexpr (8 * kBlocks == n && kType == Dtype::kBfloat16) JAXATTN_WGMMA_OF("bf16", n, __VA_ARGS__); \
  if constexpr (8 * kBlocks == n && kType == Dtype::kFloat16) JAXATTN_WGMMA_OF("f16", n, __VA_ARGS__)

// Starts c[64 x N] = a[64 x 16] * b[16 x N], plus c if `accumulate`. N is 8 * kBlocks. Each warp
// holds 16 rows of c, in the layout that mma gives.
template <Dtype kType, int kBlocks, Major kA, Major kB>
JAXATTN_INLINE void wgmma(float (&c)[kBlocks][4], Descriptor<kA> a, Descriptor<kB> b,
                          bool accumulate) {
  static_assert(kType != Dtype::kFloat32 && (kBlocks == 8 || kBlocks == 16));
#define JAXATTN_INPUTS \
  "l"(a.bits()), "l"(b.bits()), "n"(int{kA == Major::kMN}), "n"(int{kB == Major::kMN})
  JAXATTN_WGMMA(64, "%32", "%33, %34, p, 1, 1, %35, %36", JAXATTN_INPUTS);
  JAXATTN_WGMMA(128, "%64", "%65, %66, p, 1, 1, %67, %68", JAXATTN_INPUTS);
#undef JAXATTN_INPUTS
}

// The same with each warp's 16 rows of `a` in registers, in the layout that mma takes.
template <Dtype kType, int kBlocks, Major kB>
JAXATTN_INLINE void wgmma(float (&c)[kBlocks][4], const u32 (&a)[4], Descriptor<kB> b,
                          bool accumulate) {
  static_assert(kType != Dtype::kFloat32 && (kBlocks == 8 || kBlocks == 16));
#define JAXATTN_INPUTS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "n"(int{kB == Major::kMN})
  JAXATTN_WGMMA(64, "%32", "{%33, %34, %35, %36}, %37, p, 1, 1, %38", JAXATTN_INPUTS);
  JAXATTN_WGMMA(128, "%64", "{%65, %66, %67, %68}, %69, p, 1, 1, %70", JAXATTN_INPUTS);
#undef JAXATTN_INPUTS
}
// clang-format on

}  // namespace jaxattn::ptx
