// Above head dim 256, one warp's registers cannot hold a row of results, so kDepthSplits warps
// share each row and keep a slice of its columns. Each also computes partial dot products over its
// own slice, and the warps add these through shared memory. Both passes add in the same order, and
// so get the same logits.
#pragma once

#include "cuda_ffi/kernels/accumulator.cuh"

namespace jaxattn {

// The warps with the same rows are kThreads / kDepthSplits threads apart.
template <class Sums>
struct DepthExchange {
  static constexpr int kAcross = Sums::kColumns / 8, kBlocks = Sums::kRows / 16 * kAcross;
  static constexpr int kBytes = kDepthSplits == 1 ? 0 : kBlocks * kThreads * 16;

  u32 base;

  JAXATTN_INLINE void publish(const Sums& own) const {
    if constexpr (kDepthSplits > 1) {
      JAXATTN_UNROLL
      for (int n = 0; n < kBlocks; ++n) {
        const float (&x)[4] = own.block[n / kAcross][n % kAcross];
        ptx::store_shared(at(n, ptx::thread_index()), FloatQuad{{x[0], x[1], x[2], x[3]}});
      }
    }
  }

  // Replaces this warp's sums with the total. A barrier must come between `publish` and this.
  JAXATTN_INLINE void collect(Sums& sums) const {
    if constexpr (kDepthSplits > 1) {
      constexpr u32 kApart = kThreads / kDepthSplits;
      JAXATTN_UNROLL
      for (int n = 0; n < kBlocks * kDepthSplits; ++n) {
        const int split = n % kDepthSplits, block = n / kDepthSplits;
        const auto part =
            ptx::load_shared<FloatQuad>(at(block, ptx::thread_index() % kApart + split * kApart));
        float (&x)[4] = sums.block[block / kAcross][block % kAcross];
        JAXATTN_UNROLL
        for (int i = 0; i < 4; ++i) x[i] = split == 0 ? part.value[i] : x[i] + part.value[i];
      }
    }
  }

 private:
  JAXATTN_INLINE u32 at(int block, u32 thread) const {
    return base + 16 * (block * kThreads + thread);
  }
};

}  // namespace jaxattn
