// The backward pass's first two products with mma.sync: the scores and their gradient.
#pragma once

#include "cuda_ffi/kernels/depth_splits.cuh"
#include "cuda_ffi/kernels/products.cuh"
#include "cuda_ffi/kernels/score_grads.cuh"

namespace jaxattn {

constexpr bool kHasRegisterPressure = kFillsRegisters<KeyGrad, ValueGrad, Scores, Scores>;

using ScoreExchange = DepthExchange<Scores>;
constexpr u32 kExchangeOffset = kSharedBytes - kScanBytes - 2 * ScoreExchange::kBytes;

// Recomputes this warp's attention weights, after dropout, and finds the gradient of its scores.
// Returns the scores after softcap. The whole block must call it, with a barrier between one call
// and the next. With kReloadsKeys it calls load_keys(KeyPart), and leaves the keys in their tile.
template <GradientOf kTarget, class LoadKeys>
JAXATTN_INLINE Scores differentiate_scores(const Params& p, int warp, const KeyLogits& logits,
                                           u32 key_seed, const QueryTiles& query_tiles,
                                           int first_key, int tile, Masking masking,
                                           LoadKeys load_keys, Scores& weights, Scores& grads) {
  const KeyTiles key_tiles;
  const int row = key_row_of(warp), slice = dim_split_of(warp);
  const auto compute_weight_grads = [&] {
    grads = {};
    if (scheduling_barrier<kHasRegisterPressure>())
      add_dot_products(grads, key_tiles.values, row, query_tiles.out_grads, slice);
  };
  const auto reload = [&](KeyPart part) {
    if constexpr (kReloadsKeys) {
      if (part == KeyPart::kKeys) ptx::sync_block();  // Slower warps may still need the values.
      load_keys(part);
      ptx::wait_for_copies();
      ptx::sync_block();
    }
  };
  static_assert(kDepthSplits > 1 || !kReloadsKeys);
  [[maybe_unused]] const ScoreExchange first = {kExchangeOffset},
                                       second = {first.base + ScoreExchange::kBytes};
  if constexpr (kDepthSplits > 1) {  // This product comes early, so that one barrier serves both.
    reload(KeyPart::kValues);
    compute_weight_grads();
    first.publish(grads);
  }
  reload(KeyPart::kKeys);
  weights = {};
  add_dot_products<true>(weights, key_tiles.keys, row, query_tiles.queries, slice);
  if constexpr (kDepthSplits > 1) {
    second.publish(weights);
    ptx::sync_block();
    first.collect(grads);
    second.collect(weights);
  }
  Scores slopes = logits.cap(weights);
  const Scores capped = weights;
  logits.apply_function(weights, slopes, query_tiles.operands());
  compute_weights(weights, logits, query_tiles, tile, masking);

  if constexpr (kDepthSplits == 1) compute_weight_grads();
  compute_score_grads<kTarget>(p, query_tiles, key_seed, first_key + row, slopes, weights, grads);
  return capped;
}

}  // namespace jaxattn
