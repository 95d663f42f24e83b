// Stores the key and value gradients of one tile of keys. If several blocks divide the query heads
// of a key head, or rounds divide the queries, partial sums are kept in scratch, and a final kernel
// adds them in order.
#pragma once

#include "cuda_ffi/kernels/partial_sums.cuh"
#include "cuda_ffi/kernels/score_grads.cuh"

namespace jaxattn {

// The sums over one split of a key head's query heads. `key_pair` counts (example, key head) pairs.
struct PartialKeyGrads {
  using Keys = PartialSums<KeyGrad, kKeyGradsTileFloats>;
  using Values = PartialSums<ValueGrad, kKeyGradsTileFloats>;
  static_assert(Keys::kFloats + Values::kFloats == kKeyGradsTileFloats);

  char* first_tile;

  JAXATTN_INLINE PartialKeyGrads(const Params& p, int head_split, int key_pair)
      : first_tile(p.key_grad_parts.data + (i64{key_pair} * p.head_parts + head_split) *
                                               ceil_div(p.keys, kKeyTile) * Keys::kTileBytes) {}

  JAXATTN_INLINE Keys keys() const { return Keys(first_tile); }
  JAXATTN_INLINE Values values() const { return Values(first_tile + 4 * Keys::kFloats); }
};

JAXATTN_INLINE Range key_rows_of(const Params& p, int warp, int tile) {
  return {tile * kKeyTile + key_row_of(warp), p.keys};
}

JAXATTN_INLINE void store_key_grad(const Params& p, const KeyGrad& grad, int warp,
                                   const Example& example, int key_head, int tile) {
  grad.store<kHeadDim>(p.key_grad.matrix(example, key_head), key_rows_of(p, warp, tile),
                       KeyGradSlice(dim_split_of(warp)), p.scale);
}

JAXATTN_INLINE void store_value_grad(const Params& p, const ValueGrad& grad, int warp,
                                     const Example& example, int key_head, int tile) {
  grad.store<kValueDim>(p.value_grad.matrix(example, key_head), key_rows_of(p, warp, tile),
                        ValueGradSlice(dim_split_of(warp)), 1.0f);
}

// Even blocks take a tile's keys, and odd ones its values.
JAXATTN_KERNEL(attention_key_grads, kThreads) {
  const int tiles = ceil_div(p.keys, kKeyTile);
  const int key_pair = ptx::block_index() / 2 / tiles, tile = ptx::block_index() / 2 % tiles;
  if (key_pair >= p.examples * p.key_heads) return;
  const Example example = p.example(key_pair / p.key_heads);
  const int warp = warp_index(), key_head = key_pair % p.key_heads;
  if (ptx::block_index() % 2 == 0) {
    const auto keys = [&](int split) { return PartialKeyGrads(p, split, key_pair).keys(); };
    store_key_grad(p, sum_over_splits(p.head_parts, tile, keys), warp, example, key_head, tile);
  } else {
    const auto values = [&](int split) { return PartialKeyGrads(p, split, key_pair).values(); };
    store_value_grad(p, sum_over_splits(p.head_parts, tile, values), warp, example, key_head, tile);
  }
}

}  // namespace jaxattn
