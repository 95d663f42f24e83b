// The forward pass. A block owns a tile of queries and streams the keys past it: values arrive
// while it multiplies by the keys, and the next keys while it multiplies by the values.
#pragma once

#include "cuda_ffi/kernels/logits.cuh"
#include "cuda_ffi/kernels/products.cuh"

namespace jaxattn {

constexpr int kWarpQueries = kQueryTile / (kThreads / 32);

using Scores = Accumulator<kWarpQueries, kKeyTile>;
using Output = Accumulator<kWarpQueries, kPaddedValueDim>;
using QueryTile = SharedTile<kQueryTile, kPaddedHeadDim>;
using KeyTile = SharedTile<kKeyTile, kPaddedHeadDim>;
using ValueTile = SharedTile<kKeyTile, kPaddedValueDim>;
static_assert(QueryTile::kBytes + KeyTile::kBytes + ValueTile::kBytes == kSharedBytes);

class OnlineSoftmax {
 public:
  // A sink is a logit that every row has already seen.
  JAXATTN_INLINE explicit OnlineSoftmax(float sink) {
    JAXATTN_UNROLL
    for (int i = 0; i < Scores::kOwnRows; ++i) {
      maximum_[i] = sink;
      sum_[i] = sink != negative_infinity() && lane_in_quad() == 0 ? 1.0f : 0.0f;
    }
  }

  // Turns logits into weights, and brings `out` to the new maximum.
  JAXATTN_INLINE void step(Scores& scores, Output& out) {
    JAXATTN_UNROLL
    for (int i = 0; i < Scores::kOwnRows; ++i) {
      float maximum = maximum_[i];
      JAXATTN_UNROLL
      for (int j = 0; j < Scores::kOwnColumns; ++j) maximum = ptx::max(maximum, scores(i, j));
      maximum = max_over_quad(maximum);
      const float shift = softmax_shift(maximum), decay = exponential(maximum_[i] - shift);
      float sum = 0.0f;
      JAXATTN_UNROLL
      for (int j = 0; j < Scores::kOwnColumns; ++j) {
        scores(i, j) = exponential(scores(i, j) - shift);
        sum += scores(i, j);
      }
      maximum_[i] = maximum;
      sum_[i] = ptx::fma(sum_[i], decay, sum);
      out.scale_row(i, decay);
    }
  }

  // Normalises `out` and saves the stats of `rows`. Those from `live_end` on are empty.
  JAXATTN_INLINE void finish(Output& out, Matrix stats, Range rows, int live_end) const {
    JAXATTN_UNROLL
    for (int i = 0; i < Scores::kOwnRows; ++i) {
      const int row = rows.begin + Scores::row(i);
      const float sum = sum_over_lanes<4>(sum_[i]);
      const bool live = row < live_end;
      const float factor = inverse_sum(sum);
      JAXATTN_UNROLL
      for (int j = 0; j < Output::kOwnColumns; ++j) out(i, j) = live ? out(i, j) * factor : 0.0f;
      if (row < rows.end && lane_in_quad() == 0) {
        ptx::store_global(stats.at(row, 0), live ? maximum_[i] : negative_infinity());
        ptx::store_global(stats.at(row, 1), live ? sum : 0.0f);
      }
    }
  }

 private:
  float maximum_[Scores::kOwnRows];
  float sum_[Scores::kOwnRows];  // This lane's share; the quad adds them at the end.
};

JAXATTN_KERNEL(attention_forward, kThreads) {
  const int tiles = ceil_div(p.queries, kQueryTile), pair = ptx::block_index() / tiles;
  if (pair >= p.examples * p.heads) return;
  const Example example = p.example(pair / p.heads);
  const int head = pair % p.heads;
  // Causal attention's last tile is its longest, so that one starts first.
  const Range queries = tile_range(tiles - 1 - ptx::block_index() % tiles, kQueryTile);
  const int warp_row = warp_index() * kWarpQueries;
  const Range own = {queries.begin + warp_row, queries.begin + warp_row + kWarpQueries};

  const Band band = band_of(p, example);
  const Logits logits(p, band, example, head);
  const Range key_tiles = band.keys_seen_by(queries).tiles(kKeyTile),
              own_keys = band.keys_seen_by(own);
  const Matrix key = p.key.matrix(example, head / p.group_size());
  const Matrix value = p.value.matrix(example, head / p.group_size());
  const u32 query_seed = dropout_seed(p, example, head, 0),
            key_seed = dropout_seed(p, example, head, 1);

  const QueryTile query_tile = {0};
  const KeyTile key_tile = {QueryTile::kBytes};
  const ValueTile value_tile = {QueryTile::kBytes + KeyTile::kBytes};
  if (!key_tiles.empty()) {
    query_tile.load<kThreads, kHeadDim>(p.query.matrix(example, head), queries.begin, band.queries);
    key_tile.load<kThreads, kHeadDim>(key, key_tiles.begin * kKeyTile, band.keys);
  }

  OnlineSoftmax softmax(p.sinks ? ptx::load_global<float>(p.sinks.matrix(example, head).data)
                                : negative_infinity());
  Output out;
  for (int number = key_tiles.begin; number < key_tiles.end; ++number) {
    const Range keys = tile_range(number, kKeyTile);
    const bool warp_sees_tile = !(keys & own_keys).empty();
    ptx::wait_for_copies();
    ptx::sync_block();
    value_tile.load<kThreads, kValueDim>(value, keys.begin, band.keys);
    Scores scores;
    if (warp_sees_tile) add_dot_products(scores, query_tile, warp_row, key_tile);

    ptx::wait_for_copies();
    ptx::sync_block();
    if (number + 1 < key_tiles.end) key_tile.load<kThreads, kHeadDim>(key, keys.end, band.keys);
    if (!warp_sees_tile) continue;

    logits.for_tile(own, keys, [&](auto on_edge) {
      Scores::for_each([&](int i, int j) {
        scores(i, j) = logits
                           .at(on_edge, own.begin + Scores::row(i), keys.begin + Scores::column(j),
                               scores(i, j))
                           .value;
      });
    });
    softmax.step(scores, out);
    if constexpr (kHasDropout) {
      Scores::for_each([&](int i, int j) {
        const u32 query_code = position_code<u32>(query_seed, own.begin + Scores::row(i));
        const u32 key_code = position_code<u32>(key_seed, keys.begin + Scores::column(j));
        if (!is_kept(query_code, key_code, p.dropout_threshold)) scores(i, j) = 0.0f;
      });
    }
    add_weighted_rows(out, scores, value_tile);
  }

  const Range rows = own & Range{0, p.queries};
  softmax.finish(out, p.stats.matrix(example, head), rows, band.queries);
  out.store<kValueDim>(p.out.matrix(example, head), rows, ColumnSlice<kPaddedValueDim, 1>(0),
                       kHasDropout ? p.dropout_scale : 1.0f);
}

}  // namespace jaxattn
