// The backward pass's inner loop on wgmma. Each warpgroup owns 64 of the tile's keys. The softmax
// runs during the second product, and the scores' gradient goes to shared memory during the third.
#pragma once

#include "cuda_ffi/kernels/backward_kernel.cuh"
#include "cuda_ffi/kernels/hopper/products.cuh"

namespace jaxattn {

using ScoreGradTile = SharedTile<kKeyTile, kQueryTile>;
static_assert(kScoreGradOffset + ScoreGradTile::kBytes == kSharedBytes);
static_assert(kStages == 2 && kDimSplits == 1 && QueryTiles::kBytes % 1024 == 0);

JAXATTN_INLINE void KeyTileGrads::add_head(const Params& p, const Band& band, int n,
                                           const TileRun& run, int first_new_tile,
                                           bool loads_keys) {
  const Range query_tiles = run.tiles;
  const BackwardTask task(p);
  const int head = task.first_head + n;
  const int first_key = key_tile_ * kKeyTile, warp_row = key_row_of(warp_);
  const KeyLogits logits(p, band, first_key + warp_row);
  const u32 key_seed = dropout_seed(p, task.example, head, 1);
  QuerySource source(p, task.example, task.flat_example, head, query_tiles.begin);
  const int first_partial = ptx::opaque(task.first_partial_tile_of(p, n));
  const KeyTiles key_tiles;
  const ScoreGradTile score_grads = {kScoreGradOffset};
  const auto stage_of = [](u32 tile) { return QueryTiles(tile % kStages); };

  ptx::sync_block();  // The other warpgroup's last products may still be reading both stages.
  stage_of(query_tiles.begin).load(source, band, query_tiles.begin);
  if (loads_keys) key_tiles.load(p, band, task.example, task.key_head, first_key);
  for (int tile = query_tiles.begin; tile < query_tiles.end; ++tile) {
    const QueryTiles current = stage_of(tile);
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
    ptx::sync_block();
    Scores weights, grads;
    start_dot_products(weights, key_tiles.keys, warp_row, current.queries);
    start_dot_products(grads, key_tiles.values, warp_row, current.out_grads);
    if (tile + 1 < query_tiles.end) stage_of(tile + 1).load(source, band, tile + 1);

    wait_for_products<1>(weights);
    Scores slopes;
    if (scheduling_barrier()) {  // Keeps ptxas from moving the next wait above the exponentials.
      slopes = logits.cap(weights);
      compute_weights(weights, logits, current, tile);
    }
    wait_for_products(grads);
    compute_score_grads<GradientOf::kDotProduct>(p, current, key_seed, first_key + warp_row, slopes,
                                                 weights, grads);
    PackedRows<kQueryTile> packed_weights, packed_grads;
    packed_weights.pack(weights);
    start_weighted_rows(value_grad_, packed_weights, current.out_grads);
    packed_grads.pack(grads);
    packed_grads.store(score_grads, warp_row);
    start_weighted_rows(key_grad_, packed_grads, current.queries);

    ptx::fence_async_proxy();
    // Its address is recomputed here, because the softmax has no registers to spare for it.
    const PartialQueryGrad query_grads =
        partial_query_grad(p, ptx::prevent_hoisting(first_partial));
    QueryGrad query_grad = {};
    if (has_query_grad(warp_) && tile < first_new_tile) query_grad = query_grads.load(tile);
    ptx::sync_block();
    if (has_query_grad(warp_)) {
      start_transposed_product(query_grad, score_grads, query_row_of(warp_), key_tiles.keys,
                               query_slice_of(warp_).first);
      wait_for_products(value_grad_, key_grad_, query_grad);
      query_grads.store(tile, query_grad);
    } else {
      wait_for_products(value_grad_, key_grad_);
    }
  }
}

}  // namespace jaxattn
