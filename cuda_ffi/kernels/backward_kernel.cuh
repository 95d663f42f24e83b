// The backward pass, which takes five matrix products for each tile. A block owns one key head, or
// with split-K a share of its key tiles and query heads. It keeps a key tile's gradients in
// registers while the queries of those heads stream past. The portable and the Hopper kernels each
// define that inner loop, add_head.
//
// Each split of the keys needs its own copy of the query gradient. For a long sequence, too few
// copies fit in memory to fill a GPU, so the pass is launched p.rounds times instead. The queries
// are cut into that many chunks, and the key tiles are divided round-robin into as many shares. A
// block takes one chunk and one share, and each round pairs every chunk with a different share. So
// the blocks of a launch never add to the same sum, one copy of each gradient serves them all, and
// none waits for another.
#pragma once

#include "cuda_ffi/kernels/key_grads.cuh"
#include "cuda_ffi/kernels/query_grad.cuh"

namespace jaxattn {

// What this block owns. It is recomputed at each use, because the main loop has no registers to
// spare for it.
struct BackwardTask {
  int key_split, head_split, key_pair, chunk, flat_example, key_head, first_head;
  Example example;

  JAXATTN_INLINE explicit BackwardTask(const Params& p) {
    const u32 block = ptx::prevent_hoisting(ptx::block_index());
    key_split = block % p.key_parts;
    head_split = block / p.key_parts % p.head_parts;
    const u32 rest = block / p.key_parts / p.head_parts, key_pairs = p.examples * p.key_heads;
    key_pair = rest % key_pairs;
    // Causal attention's last chunk is its longest, so that one starts first.
    chunk = p.rounds - 1 - rest / key_pairs;
    flat_example = key_pair / p.key_heads;
    key_head = key_pair % p.key_heads;
    example = p.example(flat_example);
    first_head = (key_head * p.head_parts + head_split) * (p.group_size() / p.head_parts);
  }

  // Assigning tiles round-robin gives the blocks equal work, even under a causal mask.
  JAXATTN_INLINE int first_key_tile(const Params& p) const {
    return key_split + p.key_parts * (u32(chunk + p.round) % p.rounds);
  }

  JAXATTN_INLINE Range query_tiles(const Params& p) const {
    const u32 tiles = ceil_div(p.queries, kQueryTile);
    return tile_range(chunk, ceil_div<u32>(tiles, p.rounds)) & Range{0, int(tiles)};
  }

  JAXATTN_INLINE int first_partial_tile_of(const Params& p, int n) const {
    return first_partial_tile(p, key_split, flat_example * p.heads + first_head + n);
  }
};

// Accumulates the key and value gradients of one key tile in a warp's registers.
class KeyTileGrads {
 public:
  JAXATTN_INLINE KeyTileGrads(int warp, int key_tile) : warp_(warp), key_tile_(key_tile) {}

  // Adds what these query tiles contribute, for all the task's heads. The partial query gradient is
  // added to for the tiles below `first_new_tile`, and initialised for the others.
  JAXATTN_INLINE void add(const Params& p, const Band& band, Range query_tiles,
                          int first_new_tile) {
    const auto scanner = [&](int n) {
      const BackwardTask task(p);
      return QueryTileScanner(p, {p, task.example, task.first_head + n}, key_tile_);
    };
    const Range candidates = kHasSegments ? scanner(0).narrowed(query_tiles) : query_tiles;
    bool has_keys = false;
    for_each_run(query_tiles, [&](Range tiles) {
      TileRun run = {tiles};
      for (int n = 0; n * p.head_parts * p.key_heads < p.heads; ++n) {
        if constexpr (kSkipsTiles) {
          if (n == 0 || QueryTileScanner::depends_on_head(p))
            run = scanner(n).scan(tiles & candidates);
          clear_skipped_tiles(p, n, run, {greater(tiles.begin, first_new_tile), tiles.end});
          if (run.visible == 0) continue;
        }
        add_head(p, band, n, run, first_new_tile, kSkipsTiles ? !has_keys : n == 0);
        has_keys = true;
      }
    });
  }

  JAXATTN_INLINE void store(const Params& p) const {
    const BackwardTask task(p);
    if (!p.key_grad_parts) {
      store_key_grad(p, key_grad_, warp_, task.example, task.key_head, key_tile_);
      store_value_grad(p, value_grad_, warp_, task.example, task.key_head, key_tile_);
    } else {
      const PartialKeyGrads partial(p, task.head_split, task.key_pair);
      partial.keys().add(key_tile_, key_grad_, p.round == 0);
      partial.values().add(key_tile_, value_grad_, p.round == 0);
    }
  }

 private:
  // Adds what the task's n-th query head contributes, in the visible tiles of a run.
  JAXATTN_INLINE void add_head(const Params& p, const Band& band, int n, const TileRun& run,
                               int first_new_tile, bool loads_keys);

  // Zeroes the partial query gradient of skipped tiles, because later key tiles and
  // attention_query_grad read it for every tile within the band.
  JAXATTN_INLINE void clear_skipped_tiles(const Params& p, int n, const TileRun& run,
                                          Range new_tiles) const {
    if (new_tiles.empty() || !has_query_grad(warp_)) return;
    const BackwardTask task(p);
    const PartialQueryGrad sums = partial_query_grad(p, task.first_partial_tile_of(p, n));
    JAXATTN_NO_UNROLL
    for (int tile = new_tiles.begin; tile < new_tiles.end; ++tile) {
      if (!run.is_visible(tile)) sums.store(tile, {});
    }
  }

  int warp_, key_tile_;
  KeyGrad key_grad_ = {};
  ValueGrad value_grad_ = {};
};

JAXATTN_INLINE void clear_query_grads(const Params& p, const BackwardTask& task, int warp) {
  if (!has_query_grad(warp)) return;
  const Range tiles = task.query_tiles(p);
  JAXATTN_NO_UNROLL
  for (int n = 0; n * p.head_parts * p.key_heads < p.heads; ++n) {
    const PartialQueryGrad sums = partial_query_grad(p, task.first_partial_tile_of(p, n));
    JAXATTN_NO_UNROLL
    for (int tile = tiles.begin; tile < tiles.end; ++tile) sums.store(tile, {});
  }
}

JAXATTN_KERNEL(attention_backward, kThreads) {
  const BackwardTask task(p);
  if (task.chunk < 0) return;
  const Band band = band_of(p, task.example);
  const int warp = warp_index();

  // Query tiles below this index already have a partial gradient, because the band only moves
  // forward with the keys. Rounds visit the keys out of order, so there the first round zeroes all
  // the sums instead.
  int first_new_tile = p.rounds == 1 ? 0 : p.queries;
  if (p.rounds > 1 && p.round == 0) clear_query_grads(p, task, warp);
  const int key_tiles = ceil_div(p.keys, kKeyTile);
  for (int tile = task.first_key_tile(p); tile < key_tiles; tile += p.key_parts * p.rounds) {
    const Range query_tiles = band.queries_seeing(tile_range(tile, kKeyTile)).tiles(kQueryTile) &
                              BackwardTask(p).query_tiles(p);
    KeyTileGrads grads(warp, tile);
    if (!query_tiles.empty()) {
      grads.add(p, band, query_tiles, first_new_tile);
      first_new_tile = greater(first_new_tile, query_tiles.end);
    } else if (p.round > 0) {
      continue;
    }
    grads.store(p);
  }
}

}  // namespace jaxattn
