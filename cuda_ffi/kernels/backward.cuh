// The portable backward pass's inner loop, on mma.sync.
#pragma once

#include "cuda_ffi/kernels/backward_kernel.cuh"
#include "cuda_ffi/kernels/bias_grad.cuh"
#include "cuda_ffi/kernels/score_products.cuh"

namespace jaxattn {

using ScoreGradTile = Transposer<kKeyTile, kQueryTile>;
constexpr int kSpareBytes = kExchangeOffset - kScoreGradOffset - ScoreGradTile::Tile::kBytes;
static_assert(kHasTermGradTile ? kSpareBytes >= 0 : kSpareBytes == 0);

JAXATTN_INLINE void KeyTileGrads::add_head(const Params& p, const Band& band, int n,
                                           const TileRun& run, int first_new_tile,
                                           bool loads_keys) {
  const BackwardTask task(p);
  const int head = task.first_head + n;
  const int first_key = key_tile_ * kKeyTile, first_tile = run.next_visible(run.tiles.begin);
  const KeyLogits logits(p, band, first_key + key_row_of(warp_));
  const u32 key_seed = dropout_seed(p, task.example, head, 1);
  QuerySource source(p, task.example, task.flat_example, head, first_tile);
  const OperandSource operands(p, task.example, head);
  const PartialQueryGrad query_grads = partial_query_grad(p, task.first_partial_tile_of(p, n));
  const KeyTiles key_tiles;
  const ScoreGradTile score_grads = {{kScoreGradOffset}};
  const auto stage_of = [](u32 iteration) { return QueryTiles(iteration % kStages); };
  const auto fetch = [&](int iteration, int tile, int skipped) {
    if (tile >= run.tiles.end) return;
    source.skip(skipped);
    stage_of(iteration).load(source, band, tile);
    stage_of(iteration).operands(run.masking(tile)).load(p, operands, tile * kQueryTile, first_key);
  };

  fetch(first_tile, first_tile, 0);
  const auto reload_keys = [&](KeyPart part) {
    const BackwardTask again(p);
    key_tiles.load(p, band, again.example, again.key_head, first_key, part);
  };
  if (!kReloadsKeys && loads_keys) {
    ptx::sync_block();  // Slower warps may still be reading the last keys.
    key_tiles.load(p, band, task.example, task.key_head, first_key);
    if constexpr (kRoundsToTf32) ptx::wait_for_copies();
    key_tiles.round();
  }
  for (int tile = first_tile, iteration = tile, next; tile < run.tiles.end;
       tile = next, ++iteration) {
    const QueryTiles current = stage_of(iteration);
    next = run.next_visible(tile + 1);
    ptx::wait_for_copies();
    current.round();
    ptx::sync_block();
    if constexpr (kStages == 2) fetch(iteration + 1, next, next - tile - 1);

    Scores weights, grads;
    differentiate_scores<GradientOf::kDotProduct>(p, warp_, logits, key_seed, current, first_key,
                                                  tile, run.masking(tile), reload_keys, weights,
                                                  grads);
    weights.round();
    grads.round();
    if (dim_split_of(warp_) == 0) score_grads.store(grads, key_row_of(warp_));
    add_weighted_rows(value_grad_, weights, current.out_grads,
                      ValueGradSlice(dim_split_of(warp_)).first);
    // This load reuses the weights' registers, and the next product hides its latency.
    QueryGrad query_grad = {};
    if (has_query_grad(warp_) && tile < first_new_tile) query_grad = query_grads.load(tile);
    if (scheduling_barrier<kHasRegisterPressure>())
      add_weighted_rows(key_grad_, grads, current.queries, KeyGradSlice(dim_split_of(warp_)).first);

    ptx::sync_block();
    if constexpr (kStages == 1) fetch(iteration + 1, next, next - tile - 1);
    if (!has_query_grad(warp_)) continue;
    if (scheduling_barrier()) {
      add_times_tile(
          query_grad,
          [&](int, int depth) { return score_grads.fragment(query_row_of(warp_), depth); },
          key_tiles.keys, query_slice_of(warp_).first);
    }
    query_grads.store(tile, query_grad);
  }
}

}  // namespace jaxattn
