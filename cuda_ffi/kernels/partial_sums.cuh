// Split-K's partial sums, in float32 in global scratch. They keep the accumulators' own layout:
// every access is 16 coalesced bytes, and within a launch a thread shares its sums with no other,
// so they need no atomics and no barrier.
#pragma once

#include "cuda_ffi/kernels/accumulator.cuh"

namespace jaxattn {

// This thread's part of a sequence of tiles, which lie kTileFloats apart. Only the block's first
// kOwners threads have a part.
template <class Sums, int kTileFloats, int kOwners = kThreads>
class PartialSums {
 public:
  static constexpr int kFloats = kOwners * Sums::kOwnRows * Sums::kOwnColumns;
  static constexpr i64 kTileBytes = kTileFloats * sizeof(float);

  JAXATTN_INLINE explicit PartialSums(char* first_tile)
      : own_(ptx::opaque(first_tile +
                         ptx::prevent_hoisting(ptx::thread_index()) * sizeof(FloatQuad))) {}

  JAXATTN_INLINE Sums load(int tile) const {
    Sums sums;
    for_each_block(tile, [&](const char* at, int r, int c) {
      const auto quad = ptx::load_global<FloatQuad>(at);
      JAXATTN_UNROLL
      for (int i = 0; i < 4; ++i) sums.block[r][c][i] = quad.value[i];
    });
    return sums;
  }

  JAXATTN_INLINE void store(int tile, const Sums& sums) const {
    for_each_block(tile, [&](char* at, int r, int c) {
      const float (&x)[4] = sums.block[r][c];
      ptx::store_global(at, FloatQuad{{x[0], x[1], x[2], x[3]}});
    });
  }

  // The first sums of a tile replace whatever the scratch held.
  JAXATTN_INLINE void add(int tile, Sums sums, bool first) const {
    if (!first) {
      const Sums earlier = load(tile);
      sums.for_each([&](int i, int j) { sums(i, j) += earlier(i, j); });
    }
    store(tile, sums);
  }

 private:
  template <class Visit>
  JAXATTN_INLINE void for_each_block(int tile, Visit visit) const {
    constexpr int kAcross = Sums::kColumns / 8;
    char* first = own_ + tile * kTileBytes;
    JAXATTN_UNROLL
    for (int n = 0; n < Sums::kRows / 16 * kAcross; ++n)
      visit(first + n * kOwners * sizeof(FloatQuad), n / kAcross, n % kAcross);
  }

  char* own_;
};

// Adds one tile of partial_of(0), partial_of(1), ... in that order.
template <class PartialOf>
JAXATTN_INLINE auto sum_over_splits(int splits, int tile, PartialOf partial_of) {
  decltype(partial_of(0).load(0)) sum = {};
  JAXATTN_NO_UNROLL
  for (int split = 0; split < splits; ++split) {
    const auto share = partial_of(split).load(tile);
    sum.for_each([&](int i, int j) { sum(i, j) += share(i, j); });
  }
  return sum;
}

}  // namespace jaxattn
