// The portable forward pass. A block owns a tile of queries and streams the keys past it: values
// arrive while it multiplies by the keys, and the next keys while it multiplies by the values.
#pragma once

#include "cuda_ffi/kernels/depth_splits.cuh"
#include "cuda_ffi/kernels/forward_rows.cuh"
#include "cuda_ffi/kernels/products.cuh"
#include "cuda_ffi/kernels/tile_skipping.cuh"

namespace jaxattn {

constexpr u32 kKeyOffset = QueryTile::kBytes, kValueOffset = kKeyOffset + KeyTile::kBytes,
              kExchangeOffset = kValueOffset + ValueTile::kBytes,
              kOperandsOffset = kExchangeOffset + DepthExchange<Scores>::kBytes;
static_assert(kOperandsOffset + Operands::kBytes + kScanBytes == kSharedBytes);

JAXATTN_INLINE TileScanner<RowsAre::kQueries> scanner_of(const Params& p, const ForwardTask& task) {
  return {p, {p, task.example, task.head}, task.queries.begin / kQueryTile};
}

// Attends to the visible key tiles of a TileRun, for this warp's rows. The caller has already
// started to load the queries.
JAXATTN_INLINE void attend_to_run(const Params& p, const ForwardTask& task, const Band& band,
                                  const TileRun& run, int warp_row, ForwardRows& rows,
                                  Output& out) {
  const int first_tile = run.next_visible(run.tiles.begin);
  const int first_query = task.queries.begin, key_head = task.head / p.group_size();
  const Range own = {first_query + warp_row, first_query + warp_row + kWarpQueries};
  const Range own_tiles = band.keys_seen_by(own).tiles(kKeyTile);
  RowStream key(p.key.matrix(task.example, key_head), first_tile * kKeyTile);
  RowStream value(p.value.matrix(task.example, key_head), first_tile * kKeyTile);
  const OperandSource source(p, task.example, task.head);
  const QueryTile query_tile = {0};
  const KeyTile key_tile = {kKeyOffset};
  const ValueTile value_tile = {kValueOffset};
  const DepthExchange<Scores> exchange = {kExchangeOffset};
  const int slice = own_slice();

  if (first_tile < run.tiles.end) key_tile.load<kHeadDim>(key, band.keys - first_tile * kKeyTile);
  for (int tile = first_tile, next; tile < run.tiles.end; tile = next) {
    const int first_key = tile * kKeyTile;
    const bool warp_sees_tile = tile >= own_tiles.begin && tile < own_tiles.end;
    const Masking masking = run.masking(tile);
    const Operands operands(kOperandsOffset, masking);
    // The mask replaces a padded key's logits, so only its value needs to be zero.
    const u32 padded = masking.by_operands ? padded_rows(p, source.mask, first_key) : 0;
    ptx::wait_for_copies();
    key_tile.round();
    ptx::sync_block();
    value_tile.load<kValueDim>(value, band.keys - first_key, padded);
    operands.load(p, source, first_query, first_key);
    Scores scores;
    if (warp_sees_tile) {
      scores = {};
      add_dot_products(scores, query_tile, warp_row, key_tile, slice);
      exchange.publish(scores);
    }

    ptx::wait_for_copies();
    value_tile.round();
    ptx::sync_block();
    next = run.next_visible(tile + 1);
    key.skip((next - tile - 1) * kKeyTile);
    value.skip((next - tile - 1) * kKeyTile);
    if (next < run.tiles.end) key_tile.load<kHeadDim>(key, band.keys - next * kKeyTile);
    if (!warp_sees_tile) continue;

    exchange.collect(scores);
    const auto rescale = [&](int i, float factor) { out.scale_row(i, factor); };
    rows.compute_weights(scores, tile, rescale, operands);
    scores.round();
    if (scheduling_barrier<kFillsRegisters<Scores, Output>>())
      add_weighted_rows(out, scores, value_tile, OutputSlice(slice).first);
  }
}

JAXATTN_KERNEL(attention_forward, kThreads) {
  const ForwardTask task(p);
  if (task.pair >= p.examples * p.heads) return;
  const int warp_row = query_row_of(warp_index());
  const Band band = band_of(p, task.example);
  const Range key_tiles = band.keys_seen_by(task.queries).tiles(kKeyTile);
  if (!key_tiles.empty()) {
    const QueryTile query_tile = {0};
    RowStream query(p.query.matrix(task.example, task.head), task.queries.begin);
    query_tile.load<kHeadDim>(query, band.queries - task.queries.begin);
    if constexpr (kRoundsToTf32) ptx::wait_for_copies();
    query_tile.round();
  }

  ForwardRows rows(p, task, band, task.queries.begin + warp_row);
  Output out = {};
  for_each_run(scanner_of(p, task).narrowed(key_tiles), [&](Range tiles) {
    // The task is recomputed here, so that it occupies no registers during the inner loop.
    const ForwardTask again = kSkipsTiles ? ForwardTask(p) : task;
    attend_to_run(p, again, band, scanner_of(p, again).scan(tiles), warp_row, rows, out);
  });
  if constexpr (kSkipsTiles) ptx::wait_for_copies();  // For the queries, if every tile was hidden.
  rows.store(out, band);
}

}  // namespace jaxattn
