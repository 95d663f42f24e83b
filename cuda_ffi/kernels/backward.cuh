// The backward pass, in five matrix products a tile. A block owns one key head (or one part of its
// key tiles). It keeps a key tile's gradients in registers while the queries of all the heads in
// the group stream past.
#pragma once

#include "cuda_ffi/kernels/bias_grad.cuh"
#include "cuda_ffi/kernels/query_grad.cuh"
#include "cuda_ffi/kernels/score_grads.cuh"

namespace jaxattn {

using KeyGradSlice = ColumnSlice<kPaddedHeadDim, kDimSplits>;
using ValueGradSlice = ColumnSlice<kPaddedValueDim, kDimSplits>;
using ScoreGradTile = Transposer<kKeyTile, kQueryTile>;
constexpr int kScoreGradOffset = KeyTiles::kBytes + kStages * QueryTiles::kBytes;
static_assert(kScoreGradOffset + ScoreGradTile::Tile::kBytes == kSharedBytes);

class KeyTileGrads {
 public:
  JAXATTN_INLINE explicit KeyTileGrads(int warp) : warp_(warp) {}

  // Adds what one query head contributes. The key tiles' copies may still be on their way.
  JAXATTN_INLINE void add_head(const Params& p, const Band& band, const Example& example,
                               int flat_example, int head, int part, int first_key,
                               Range query_tiles) {
    const Logits logits(p, band, example, head);
    const u32 key_seed = dropout_seed(p, example, head, 1);
    const QuerySource source(p, example, flat_example, head);
    const QueryGradPart query_grads(p, part, flat_example * p.heads + head);
    const KeyTiles key_tiles;
    const ScoreGradTile score_grads = {{kScoreGradOffset}};
    const auto fetch = [&](int tile) {
      if (tile < query_tiles.end) QueryTiles(tile % kStages).load(source, band, tile * kQueryTile);
    };

    fetch(query_tiles.begin);
    for (int tile = query_tiles.begin; tile < query_tiles.end; ++tile) {
      ptx::wait_for_copies();
      ptx::sync_block();
      if constexpr (kStages == 2) fetch(tile + 1);

      const QueryTiles current(tile % kStages);
      Scores weights, grads;
      differentiate_scores<GradientOf::kDotProduct>(p, warp_, logits, key_seed, key_tiles, current,
                                                    first_key, tile * kQueryTile, weights, grads);
      if (dim_split_of(warp_) == 0) score_grads.store(grads, key_row_of(warp_));
      add_weighted_rows(value_grad_, weights, current.out_grads,
                        ValueGradSlice(dim_split_of(warp_)).first);
      add_weighted_rows(key_grad_, grads, current.queries, KeyGradSlice(dim_split_of(warp_)).first);

      QueryGrad query_grad = query_grads.load(tile);
      ptx::sync_block();
      if constexpr (kStages == 1) fetch(tile + 1);
      add_times_tile(
          query_grad,
          [&](int, int depth) { return score_grads.fragment(query_row_of(warp_), depth); },
          key_tiles.keys, query_slice_of(warp_).first);
      query_grads.store(tile, query_grad);
    }
  }

  JAXATTN_INLINE void store(const Params& p, const Example& example, int key_head,
                            int first_key) const {
    const Range rows = {first_key + key_row_of(warp_), p.keys};
    key_grad_.store<kHeadDim>(p.key_grad.matrix(example, key_head), rows,
                              KeyGradSlice(dim_split_of(warp_)), p.scale);
    value_grad_.store<kValueDim>(p.value_grad.matrix(example, key_head), rows,
                                 ValueGradSlice(dim_split_of(warp_)), 1.0f);
  }

 private:
  int warp_;
  Accumulator<kWarpKeys, KeyGradSlice::kWidth> key_grad_;
  Accumulator<kWarpKeys, ValueGradSlice::kWidth> value_grad_;
};

JAXATTN_KERNEL(attention_backward, kThreads) {
  const int part = ptx::block_index() % p.key_parts, key_pair = ptx::block_index() / p.key_parts;
  if (key_pair >= p.examples * p.key_heads) return;
  const int flat_example = key_pair / p.key_heads, key_head = key_pair % p.key_heads;
  const Example example = p.example(flat_example);
  const Band band = band_of(p, example);
  const int warp = warp_index();
  const Range heads = tile_range(key_head, p.group_size());

  for (int head = heads.begin; head < heads.end; ++head) {
    const QueryGradPart query_grads(p, part, flat_example * p.heads + head);
    for (int tile = 0; tile < ceil_div(p.queries, kQueryTile); ++tile)
      query_grads.store(tile, QueryGrad());
  }

  // Dealing tiles out in turn gives the parts equal work under a causal mask too.
  for (int number = part; number < ceil_div(p.keys, kKeyTile); number += p.key_parts) {
    const Range keys = tile_range(number, kKeyTile);
    const Range query_tiles = band.queries_seeing(keys).tiles(kQueryTile);
    KeyTileGrads grads(warp);
    if (!query_tiles.empty()) {
      ptx::sync_block();  // Slower warps may still be reading the last keys.
      KeyTiles().load(p, band, example, key_head, keys.begin);
      for (int head = heads.begin; head < heads.end; ++head) {
        grads.add_head(p, band, example, flat_example, head, part, keys.begin, query_tiles);
      }
    }
    grads.store(p, example, key_head, keys.begin);
  }
}

}  // namespace jaxattn
