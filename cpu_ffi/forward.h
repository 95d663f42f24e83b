// The forward pass. A task is one chunk of query rows, with an online softmax over the keys.
#pragma once

#include "cpu_ffi/key_tile.h"
#include "cpu_ffi/logits.h"
#include "cpu_ffi/stage.h"

namespace jaxattn::cpu {
namespace {

// One thread's workspace for the forward pass, and the loops that run its tasks.
class Forward {
 public:
  static constexpr int kBlockRows = 48;  // The query rows in a tile of scores.

  Forward(const Params& p, int chunk_rows, Arena& arena)
      : p_(p),
        chunk_rows_(chunk_rows),
        chunks_(ceil_div<i64>(stacked_rows(p), chunk_rows)),
        prefetcher_(p, chunk_rows, arena),
        keys_(p, p.key, p.head_dim, arena),
        values_(p, p.value, p.value_dim, arena),
        rows_(arena.take<QueryRow>(chunk_rows)),
        queries_(arena.take(chunk_rows * pitch(p.head_dim))),
        out_(arena.take(chunk_rows * pitch(p.value_dim))),
        maxima_(arena.take(chunk_rows + kLanes)),
        sums_(arena.take(chunk_rows + kLanes)),
        scores_(arena.take(lesser(chunk_rows, kBlockRows) * kScorePitch)),
        decay_(arena.take(kBlockRows + kLanes)),
        score_function_(p, kBlockRows, arena),
        mask_function_(p, kBlockRows, arena) {}

  void run(i64 begin, i64 end) {
    ChunkPlace next = place_of(begin);
    for (i64 task = begin; task < end; ++task) {
      const QueryChunk chunk(p_, next, rows_);
      prefetcher_.clear();
      if (task + 1 < end) {
        next = place_of(task + 1);
        prefetch_keys(next, next.first_keys(p_));
        next.prefetch_queries(p_, p_.query, p_.head_dim, prefetcher_);
      }
      chunk.place.prefetch_queries(p_, p_.out, p_.value_dim, prefetcher_);
      run_chunk(chunk);
    }
  }

 private:
  ChunkPlace place_of(i64 task) const {
    const int pair = static_cast<int>(task / chunks_);
    // Causal attention's last chunk is its longest, so that one starts first.
    return ChunkPlace::of(p_, p_.example(pair / p_.key_heads), pair % p_.key_heads,
                          chunks_ - 1 - task % chunks_, chunk_rows_);
  }

  void prefetch_keys(const ChunkPlace& place, Range keys) {
    if (chunk_rows_ <= kStreamingRows) return;  // The products prefetch for themselves.
    place.prefetch_keys(p_, p_.value, keys, p_.value_dim, prefetcher_);
    place.prefetch_keys(p_, p_.key, keys, p_.head_dim, prefetcher_);
  }

  void run_chunk(const QueryChunk& chunk) {
    start(chunk);
    const Logits logits(p_, chunk, score_function_, mask_function_);
    const Range seen = chunk.keys_seen(), key_tiles = seen.tiles(kKeyTile);
    for (int number = key_tiles.begin; number < key_tiles.end; ++number) {
      const Range keys = tile_range(number, kKeyTile) & seen;
      prefetch_keys(chunk.place, tile_range(number + 1, kKeyTile) & seen);
      bool keys_are_loaded = false;
      logits.for_each_tile(keys, kBlockRows, [&](const Tile& tile, Visible visible) {
        if (visible == Visible::kNone) return;
        if (!keys_are_loaded) {
          keys_.read(chunk, keys);
          keys_.prepare_dot_products();
          values_.read(chunk, keys, chunk.valid_rows);
          keys_are_loaded = true;
        }
        attend(logits, tile, visible);
      });
    }
    finish(chunk);
  }

  void start(const QueryChunk& chunk) {
    chunk.pack(
        p_.query, p_.dtype, p_.head_dim, [scale = p_.scale](int) { return scale; }, queries_);
    fill_zero(out_, sizeof(float) * chunk.valid_rows * pitch(p_.value_dim));
    for (int i = 0; i < chunk.place.rows; i += kLanes) {
      store(maxima_ + i, splat(negative_infinity()));
      store(sums_ + i, Floats{});
    }
    if (!p_.sinks) return;
    // An attention sink is an extra logit with no value, so it initialises the maximum and the sum.
    const HeadRows sinks = chunk.rows_of(p_.sinks);
    for (int i = 0; i < chunk.valid_rows; ++i) {
      maxima_[i] = load<float>(sinks.at(chunk.rows[i]));
      sums_[i] = maxima_[i] == negative_infinity() ? 0.0f : 1.0f;
    }
  }

  void attend(const Logits& logits, const Tile& tile, Visible visible) {
    if (p_.bias) logits.prefetch(tile, p_.bias, p_.bias_dtype, prefetcher_);
    const FloatRows queries = {queries_, pitch(p_.head_dim)};
    keys_.dot_products(tile, queries.from_row(tile.first_row), scores_, prefetcher_);
    logits.apply(tile, visible, scores_);
    exponentiate(tile);
    if (p_.seeds) {
      logits.for_each_dropout_vector(tile, [scores = scores_](int at, Ints kept) {
        store(scores + at, kept ? load(scores + at) : Floats{});
      });
    }
    tile.clear_unseen(scores_);
    values_.sum_over_keys(tile, scores_, decay_, out_ + tile.first_row * pitch(p_.value_dim),
                          prefetcher_);
  }

  // One step of the online softmax. Logits become weights, and decay_ receives the factor for what
  // each row has summed so far. Reductions across lanes are made for kLanes rows at once.
  void exponentiate(const Tile tile) {
    float* const scores = scores_;
    for (int first = 0; first < tile.row_count; first += kLanes) {
      const int count = lesser(kLanes, tile.row_count - first);
      float* const maxima = maxima_ + tile.first_row + first;
      float* const sums = sums_ + tile.first_row + first;
      Floats partial[kLanes];
      for (int i = 0; i < kLanes; ++i)
        partial[i] = i < count ? lane_maxima(tile, first + i) : Floats{};
      const Floats previous = load(maxima), largest = maximum(row_maxima(partial), previous);
      const Floats shifts = softmax_shift(largest), decay = exp(previous - shifts);
      for (int i = 0; i < count; ++i) {
        Floats sum = {};
        tile.for_each_weight(first + i, scores, shifts[i], [&](int at, Floats weight) {
          store(scores + at, weight);
          sum += weight;
        });
        partial[i] = sum;
      }
      const Ints own = count_from(0) < count;  // The other lanes belong to the next block.
      store(maxima, own ? largest : previous);
      store(sums, own ? load(sums) * decay + row_sums(partial) : load(sums));
      store(decay_ + first, decay);
    }
  }

  JAXATTN_INLINE Floats lane_maxima(const Tile& tile, int row) const {
    const float* logits = scores_ + row * kScorePitch;
    const Range seen = tile.vectors_of(row);
    Floats largest = splat(negative_infinity());
    int j = seen.begin;
    for (; j + 4 * kLanes <= seen.end; j += 4 * kLanes) {
      const auto pair = [=](int at) {
        return maximum(load(logits + at), load(logits + at + kLanes));
      };
      largest = maximum(maximum(pair(j), pair(j + 2 * kLanes)), largest);
    }
    for (; j < seen.end; j += kLanes) largest = maximum(load(logits + j), largest);
    return largest;
  }

  void finish(const QueryChunk& chunk) {
    const auto normaliser = [&](int i) { return inverse_sum(sums_[i]) * p_.dropout_scale; };
    chunk.unpack(out_, normaliser, p_.value_dim, p_.dtype, chunk.rows_of(p_.out));
    const HeadRows stats = chunk.rows_of(p_.stats);
    for (int i = 0; i < chunk.place.rows; ++i) {
      store(stats.at(chunk.rows[i], 0), maxima_[i]);
      store(stats.at(chunk.rows[i], 1), sums_[i]);
    }
  }

  const Params& p_;
  const int chunk_rows_;
  const i64 chunks_;
  Prefetcher prefetcher_;
  KeyTile keys_, values_;
  QueryRow* const rows_;
  float *const queries_, *const out_, *const maxima_, *const sums_, *const scores_, *const decay_;
  ScoreFunction score_function_;
  MaskFunction mask_function_;
};

// A row's result does not depend on its chunk, so chunks may shrink until every thread has work.
inline Stage forward_stage(const Params& p, int threads) {
  const i64 pairs = i64{p.examples} * p.key_heads;
  const auto tasks = [&](int rows) { return pairs * ceil_div<i64>(stacked_rows(p), rows); };
  int rows = balanced_chunk_rows(p, Forward::kBlockRows);
  // Several tasks for each thread balance the load, but each task reads the keys again.
  while (threads > 1 && rows > 2 * Forward::kBlockRows && tasks(rows) < 4 * threads)
    rows = round_up(rows / 2, Forward::kBlockRows);
  while (rows > 1 && tasks(rows) < threads) rows = ceil_div(rows, 2);
  return stage_of<Forward>(p, tasks(rows), rows);
}

}  // namespace
}  // namespace jaxattn::cpu
