// The forward pass on wgmma. A block owns a tile of queries, 64 for each warpgroup. As in
// FlashAttention-3, one key tile's softmax runs while the tensor cores multiply the tile before it
// by its values. Keys and values are double-buffered, and the values run one tile behind.
#pragma once

#include "cuda_ffi/kernels/forward_rows.cuh"
#include "cuda_ffi/kernels/hopper/products.cuh"

namespace jaxattn {

constexpr u32 kStageBytes = KeyTile::kBytes + ValueTile::kBytes;
static_assert(QueryTile::kBytes + 2 * kStageBytes == kSharedBytes);

JAXATTN_INLINE KeyTile keys_of(u32 tile) { return {QueryTile::kBytes + tile % 2 * kStageBytes}; }
JAXATTN_INLINE ValueTile values_of(u32 tile) { return {keys_of(tile).base + KeyTile::kBytes}; }

// After this, wgmma may read all that the block has loaded.
JAXATTN_INLINE void publish_loads() {
  ptx::wait_for_copies();
  ptx::fence_async_proxy();
  ptx::sync_block();
}

JAXATTN_KERNEL(attention_forward, kThreads) {
  const ForwardTask task(p);
  if (task.pair >= p.examples * p.heads) return;
  const int warp_row = warp_index() * kWarpQueries;
  const Band band = band_of(p, task.example);
  const Range tiles = band.keys_seen_by(task.queries).tiles(kKeyTile);
  ForwardRows rows(p, task, band, task.queries.begin + warp_row);
  Output out = {};

  if (!tiles.empty()) {
    const int key_head = task.head / p.group_size(), first_key = tiles.begin * kKeyTile;
    RowStream query(p.query.matrix(task.example, task.head), task.queries.begin);
    RowStream key(p.key.matrix(task.example, key_head), first_key);
    RowStream value(p.value.matrix(task.example, key_head), first_key);
    const auto load_for_next_iteration = [&](int tile) {
      const int keys_left = band.keys - tile * kKeyTile;
      if (tile + 1 < tiles.end) keys_of(tile + 1).load<kHeadDim>(key, keys_left - kKeyTile);
      values_of(tile).load<kValueDim>(value, keys_left);
    };
    const QueryTile query_tile = {0};
    query_tile.load<kHeadDim>(query, band.queries - task.queries.begin);
    keys_of(tiles.begin).load<kHeadDim>(key, band.keys - first_key);

    Scores scores;
    PackedRows<kKeyTile> weights;
    publish_loads();
    start_dot_products(scores, query_tile, warp_row, keys_of(tiles.begin));
    load_for_next_iteration(tiles.begin);
    wait_for_products(scores);
    rows.compute_weights(scores, tiles.begin, [](int, float) {});  // The output is still zero.
    weights.pack(scores);

    for (int tile = tiles.begin + 1; tile < tiles.end; ++tile) {
      publish_loads();
      start_dot_products(scores, query_tile, warp_row, keys_of(tile));
      start_weighted_rows(out, weights, values_of(tile - 1));
      load_for_next_iteration(tile);
      wait_for_products<1>(scores);
      // The output is in flight, so its rescaling has to wait.
      float factors[Output::kOwnRows] = {};
      bool rescales = false;
      if (scheduling_barrier()) {  // Keeps ptxas from moving the next wait above the exponentials.
        rows.compute_weights(scores, tile, [&](int i, float factor) {
          factors[i] = factor;
          rescales = true;
        });
      }
      wait_for_products(out);
      if (rescales) {
        JAXATTN_UNROLL
        for (int i = 0; i < Output::kOwnRows; ++i) out.scale_row(i, factors[i]);
      }
      weights.pack(scores);
    }

    publish_loads();
    start_weighted_rows(out, weights, values_of(tiles.end - 1));
    wait_for_products(out);
  }
  rows.store(out, band);
}

}  // namespace jaxattn
