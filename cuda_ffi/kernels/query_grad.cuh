// The query gradient. Each split of the keys sums its share in float32 scratch, and a last kernel
// adds the splits in order.
#pragma once

#include "cuda_ffi/kernels/logits.cuh"
#include "cuda_ffi/kernels/partial_sums.cuh"

namespace jaxattn {

// Warps divide a tile into groups of 16 queries, and then by columns, as long as columns remain.
constexpr int kQueryWarps = kQueryTile / 16;
static_assert(kThreads / 32 % kQueryWarps == 0);

// wgmma takes whole panels of 64 columns.
constexpr int kQueryGradSlices =
    lesser(kThreads / 32 / kQueryWarps, kHopper ? kHeadDim / 64 : kThreads);
using QueryGradSlice = ColumnSlice<kPaddedHeadDim, kQueryGradSlices>;
using QueryGrad = Accumulator<16, QueryGradSlice::kWidth>;
constexpr int kQueryGradWarps = kQueryWarps * ceil_div(kPaddedHeadDim, QueryGradSlice::kWidth);
using PartialQueryGrad = PartialSums<QueryGrad, kQueryGradTileFloats, 32 * kQueryGradWarps>;
static_assert(PartialQueryGrad::kFloats == kQueryGradTileFloats);

JAXATTN_INLINE bool has_query_grad(int warp) {
  return 32 * kQueryGradWarps == kThreads || warp < kQueryGradWarps;
}
JAXATTN_INLINE int query_row_of(u32 warp) { return warp % kQueryWarps * 16; }
JAXATTN_INLINE QueryGradSlice query_slice_of(u32 warp) {
  return QueryGradSlice(warp / kQueryWarps);
}

// Returns the index of the first tile in scratch that holds one head's sums for one split of the
// keys. `pair` is the flat index of the (example, head) pair.
JAXATTN_INLINE int first_partial_tile(const Params& p, int key_split, int pair) {
  return (key_split * p.examples * p.heads + pair) * ceil_div(p.queries, kQueryTile);
}

JAXATTN_INLINE PartialQueryGrad partial_query_grad(const Params& p, int first_tile) {
  return PartialQueryGrad(p.query_grad_parts.data + first_tile * PartialQueryGrad::kTileBytes);
}

JAXATTN_KERNEL(attention_query_grad, kThreads) {
  const int tiles = ceil_div(p.queries, kQueryTile);
  const int pair = ptx::block_index() / tiles, tile = ptx::block_index() % tiles;
  if (pair >= p.examples * p.heads) return;
  const int warp = warp_index();
  if (!has_query_grad(warp)) return;
  const Example example = p.example(pair / p.heads);
  const Band band = band_of(p, example);
  // Only the splits with a key that these queries see have written their sums.
  const Range key_tiles = band.keys_seen_by(tile_range(tile, kQueryTile)).tiles(kKeyTile);
  const int splits = band.lowest > band.highest ? 0 : lesser(key_tiles.size(), p.key_parts);
  const QueryGrad sum = sum_over_splits(splits, tile, [&](int n) {
    return partial_query_grad(p, first_partial_tile(p, (key_tiles.begin + n) % p.key_parts, pair));
  });
  const Matrix to = p.query_grad.matrix(example, pair % p.heads);
  sum.store<kHeadDim>(to, {tile * kQueryTile + query_row_of(warp), p.queries}, query_slice_of(warp),
                      p.scale);
}

}  // namespace jaxattn
