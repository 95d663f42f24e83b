// Recomputes the gradient of the logits, for the kernels that find the gradients of a bias and of a
// score function's terms. The main kernel has no registers to spare for those sums.
#pragma once

#include "common_ffi/sharing.h"
#include "cuda_ffi/kernels/score_products.cuh"

namespace jaxattn {

// One warp's share of a tile.
struct LogitGrads {
  int query_tile;
  const Scores &grads, &capped_scores;
  const KeyLogits& logits;
  Operands operands;
};

// Calls visit(LogitGrads) for each visible tile among one head's `query_tiles`, against one tile of
// keys. The whole block must call it, and a barrier comes before each visit.
template <class Visit>
JAXATTN_INLINE void for_each_logit_grad(const Params& p, const Pair& pair, int key_tile,
                                        Range query_tiles, Visit visit) {
  const int warp = warp_index(), first_key = key_tile * kKeyTile;
  const Band band = band_of(p, pair.example);
  const KeyLogits logits(p, band, first_key + key_row_of(warp));
  const u32 key_seed = dropout_seed(p, pair.example, pair.head, 1);
  const OperandSource operands(p, pair.example, pair.head);
  const Range seeing = band.queries_seeing(tile_range(key_tile, kKeyTile)).tiles(kQueryTile);
  const auto load_keys = [&](KeyPart part) {
    KeyTiles().load(p, band, pair.example, pair.head / p.group_size(), first_key, part);
  };
  for_each_run(seeing & query_tiles, [&](Range tiles) {
    const TileRun run = QueryTileScanner(p, operands, key_tile).scan(tiles);
    const int first_tile = run.next_visible(run.tiles.begin);
    if (first_tile >= run.tiles.end) return;
    const auto fetch = [&](u32 iteration, int tile) {
      if (tile >= run.tiles.end) return;
      QuerySource source(p, pair.example, pair.flat_example, pair.head, tile);
      const QueryTiles stage(iteration % kStages);
      stage.load(source, band, tile);
      stage.operands(run.masking(tile)).load(p, operands, tile * kQueryTile, first_key);
    };

    ptx::sync_block();  // Slower warps may still be reading the last run's tiles.
    if constexpr (!kReloadsKeys) load_keys(KeyPart::kBoth);
    fetch(0, first_tile);
    for (int tile = first_tile, iteration = 0, next; tile < run.tiles.end;
         tile = next, ++iteration) {
      const QueryTiles current(iteration % kStages);
      next = run.next_visible(tile + 1);
      ptx::wait_for_copies();
      if (iteration == 0) KeyTiles().round();
      current.round();
      ptx::sync_block();
      if constexpr (kStages == 2) fetch(iteration + 1, next);
      Scores weights, grads;
      const Scores capped = differentiate_scores<GradientOf::kLogit>(
          p, warp, logits, key_seed, current, first_key, tile, run.masking(tile), load_keys,
          weights, grads);
      visit(LogitGrads{tile, grads, capped, logits, current.operands()});
      if (kStages == 1 && next < run.tiles.end) {
        ptx::sync_block();
        fetch(iteration + 1, next);
      }
    }
  });
}

// Writes a warp's share of a tile into a [queries, keys] matrix or, if that has only one row, its
// sums over the queries.
JAXATTN_INLINE void store_score_grads(const Params& p, int warp, const Scores& sum, Matrix to,
                                      int first_key, int first_query) {
  JAXATTN_UNROLL
  for (int i = 0; i < Scores::kOwnRows; ++i) {
    const int key = first_key + key_row_of(warp) + Scores::row(i);
    const bool owned = key < p.keys && dim_split_of(warp) == 0;
    float total = 0.0f;
    JAXATTN_UNROLL
    for (int j = 0; j < Scores::kOwnColumns; ++j) {
      const int query = first_query + Scores::column(j);
      if (to.row_stride != 0 && owned && query < p.queries)
        ptx::store_global(to.at(query, key), sum(i, j));
      total += sum(i, j);
    }
    total = sum_over_lanes<4>(total);
    if (to.row_stride == 0 && owned && lane_in_quad() == 0) ptx::store_global(to.at(0, key), total);
  }
}

}  // namespace jaxattn
