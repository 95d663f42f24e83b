// The query gradient. Each key part sums its share in float32 scratch, and a last kernel adds the
// parts in order. The scratch keeps the accumulators' own layout: every access is 16 coalesced
// bytes, and a thread only ever reads what it wrote, so the sums need no atomics and no barrier.
#pragma once

#include "cuda_ffi/kernels/accumulator.cuh"

namespace jaxattn {

// Warps divide a tile into groups of 16 queries, and then by columns.
constexpr int kQueryWarps = kQueryTile / 16;
static_assert(kThreads / 32 % kQueryWarps == 0);

using QueryGradSlice = ColumnSlice<kPaddedHeadDim, kThreads / 32 / kQueryWarps>;
using QueryGrad = Accumulator<16, QueryGradSlice::kWidth>;
static_assert(kThreads * QueryGrad::kColumns / 2 == kQueryGradTileFloats);

JAXATTN_INLINE int query_row_of(u32 warp) { return warp % kQueryWarps * 16; }
JAXATTN_INLINE QueryGradSlice query_slice_of(u32 warp) {
  return QueryGradSlice(warp / kQueryWarps);
}

// This thread's share of one part's sums for one head.
class QueryGradPart {
 public:
  JAXATTN_INLINE QueryGradPart(const Params& p, int part, int pair)
      : own_(p.query_grad_parts.data +
             (i64{part} * p.examples * p.heads + pair) * ceil_div(p.queries, kQueryTile) *
                 kTileBytes +
             ptx::thread_index() * sizeof(FloatQuad)) {}

  JAXATTN_INLINE QueryGrad load(int tile) const {
    QueryGrad grad;
    JAXATTN_UNROLL
    for (int c = 0; c < QueryGrad::kColumns / 8; ++c) {
      const auto quad = ptx::load_global<FloatQuad>(at(tile, c));
      JAXATTN_UNROLL
      for (int i = 0; i < 4; ++i) grad.block[0][c][i] = quad.value[i];
    }
    return grad;
  }

  JAXATTN_INLINE void store(int tile, const QueryGrad& grad) const {
    JAXATTN_UNROLL
    for (int c = 0; c < QueryGrad::kColumns / 8; ++c) {
      const float (&sums)[4] = grad.block[0][c];
      ptx::store_global(at(tile, c), FloatQuad{{sums[0], sums[1], sums[2], sums[3]}});
    }
  }

 private:
  static constexpr i64 kTileBytes = kQueryGradTileFloats * sizeof(float);

  JAXATTN_INLINE char* at(int tile, int block) const {
    return own_ + tile * kTileBytes + block * kThreads * sizeof(FloatQuad);
  }

  char* own_;
};

JAXATTN_KERNEL(attention_query_grad, kThreads) {
  const int tiles = ceil_div(p.queries, kQueryTile);
  const int pair = ptx::block_index() / tiles, tile = ptx::block_index() % tiles;
  if (pair >= p.examples * p.heads) return;
  const int warp = warp_index();
  QueryGrad sum = QueryGradPart(p, 0, pair).load(tile);
  for (int part = 1; part < p.key_parts; ++part) {
    const QueryGrad share = QueryGradPart(p, part, pair).load(tile);
    QueryGrad::for_each([&](int i, int j) { sum(i, j) += share(i, j); });
  }
  const Matrix to = p.query_grad.matrix(p.example(pair / p.heads), pair % p.heads);
  sum.store<kHeadDim>(to, {tile * kQueryTile + query_row_of(warp), p.queries}, query_slice_of(warp),
                      p.scale);
}

}  // namespace jaxattn
