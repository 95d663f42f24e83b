// The backward pass, which takes five matrix products for each tile. A task owns the key and value
// gradients of one key head (with split-K, of some of its key tiles), so no two threads ever add
// into the same element.
#pragma once

#include "common_ffi/sharing.h"
#include "cpu_ffi/bias_grad.h"
#include "cpu_ffi/key_tile.h"
#include "cpu_ffi/logits.h"
#include "cpu_ffi/split_k.h"
#include "cpu_ffi/stage.h"

namespace jaxattn::cpu {
namespace {

// One thread's workspace for the backward pass, and the loops that run its tasks.
class Backward {
 public:
  static constexpr int kBlockRows = kMaxTileRows;  // The query rows in a tile of scores.

  Backward(const Params& p, int chunk_rows, Arena& arena)
      : p_(p),
        chunk_rows_(chunk_rows),
        key_pitch_(pitch(p.head_dim)),
        value_pitch_(pitch(p.value_dim)),
        chunks_(ceil_div<i64>(stacked_rows(p), chunk_rows)),
        prefetcher_(p, chunk_rows, arena),
        keys_(p, p.key, p.head_dim, arena),
        values_(p, p.value, p.value_dim, arena),
        rows_(arena.take<QueryRow>(chunk_rows)),
        queries_(arena.take(chunk_rows * key_pitch_)),
        out_grads_(arena.take(chunk_rows * value_pitch_)),
        query_grads_(arena.take(chunk_rows * greater(key_pitch_, value_pitch_))),
        shifts_(arena.take(chunk_rows)),
        deltas_(arena.take(chunk_rows)),
        weights_(arena.take(tile_floats())),
        grads_(arena.take(tile_floats())),
        slopes_(arena.take(p.softcap != 0 ? tile_floats() : 0)),
        dropout_(arena.take(p.seeds ? tile_floats() : 0)),
        key_grads_(arena.take(keys_in_workspace() * key_pitch_)),
        value_grads_(arena.take(keys_in_workspace() * value_pitch_)),
        score_function_(p, kBlockRows, arena),
        mask_function_(p, kBlockRows, arena) {}

  void run(i64 begin, i64 end) {
    const BiasGroups groups(p_, p_.key_heads);
    const i64 steps_per_task = groups.size() * chunks_, last = end * steps_per_task - 1;
    const auto step_of = [&](i64 number) {
      const i64 task = number / steps_per_task;
      const Pair pair = groups.pair(static_cast<int>(task / p_.key_parts),
                                    static_cast<int>(number % steps_per_task / chunks_));
      return Step{ChunkPlace::of(p_, pair.example, pair.head, number % chunks_, chunk_rows_),
                  static_cast<int>(task % p_.key_parts)};
    };
    Step next = step_of(begin * steps_per_task);
    for (i64 number = begin * steps_per_task; number <= last; ++number) {
      const Step step = next;
      prefetcher_.clear();
      if (number < last) prefetch_inputs((next = step_of(number + 1)).place);
      step.place.prefetch_queries(p_, p_.query_grad, p_.head_dim, prefetcher_);
      run_chunk(QueryChunk(p_, step.place, rows_), step.split);
    }
  }

 private:
  // A task goes through the chunks of every head in its bias group, in order.
  struct Step {
    ChunkPlace place;
    int split;
  };

  int tile_floats() const { return lesser(chunk_rows_, kBlockRows) * kScorePitch; }

  // The number of keys whose gradients the workspace must hold at once. With a single chunk of
  // queries, each key tile is finished before the next begins.
  i64 keys_in_workspace() const {
    const int tiles = chunks_ == 1 ? 1 : ceil_div(ceil_div(p_.keys, kKeyTile), p_.key_parts);
    return lesser<i64>(p_.keys, i64{tiles} * kKeyTile);
  }

  void prefetch_keys(const ChunkPlace& place, Range keys) {
    place.prefetch_keys(p_, p_.value, keys, p_.value_dim, prefetcher_);
    place.prefetch_keys(p_, p_.key, keys, p_.head_dim, prefetcher_);
  }

  void prefetch_inputs(const ChunkPlace& place) {
    prefetch_keys(place, place.first_keys(p_));
    place.prefetch_queries(p_, p_.query, p_.head_dim, prefetcher_);
    place.prefetch_queries(p_, p_.out, p_.value_dim, prefetcher_);
    place.prefetch_queries(p_, p_.out_grad, p_.value_dim, prefetcher_);
  }

  void run_chunk(const QueryChunk& chunk, int split) {
    const ChunkPlace& place = chunk.place;
    const Logits logits(p_, chunk, score_function_, mask_function_);
    const BiasGrad bias_grad(p_, chunk);
    start(chunk);
    if (split == 0 && p_.sink_grad) write_sink_grads(chunk);
    if (split == 0 && p_.bias_grad) bias_grad.clear_unseen();

    const bool first = place.first_row == 0;
    const bool last = place.first_row + place.rows == stacked_rows(p_);
    const Range seen = chunk.keys_seen();
    for (int number = split; number < ceil_div(p_.keys, kKeyTile); number += p_.key_parts) {
      const Range owned = tile_range(number, kKeyTile) & Range{0, p_.keys}, keys = owned & seen;
      const i64 slot = chunks_ == 1 ? 0 : number / p_.key_parts * kKeyTile;
      float* const key_grads = key_grads_ + slot * key_pitch_;
      float* const value_grads = value_grads_ + slot * value_pitch_;
      if (first) {
        fill_zero(key_grads, sizeof(float) * owned.size() * key_pitch_);
        fill_zero(value_grads, sizeof(float) * owned.size() * value_pitch_);
      }
      if (!keys.empty()) {
        if (owned.end < p_.keys - (p_.key_parts - 1) * kKeyTile)
          prefetch_keys(place, tile_range(number + p_.key_parts, kKeyTile) & seen);
        if (last) {
          place.prefetch_keys(p_, p_.value_grad, owned, p_.value_dim, prefetcher_);
          place.prefetch_keys(p_, p_.key_grad, owned, p_.head_dim, prefetcher_);
        }
        run_keys(chunk, split, logits, bias_grad, keys, key_grads, value_grads);
      }
      if (last) {
        write_key_rows(key_grads, place, owned, p_.key_grad, p_.head_dim);
        write_key_rows(value_grads, place, owned, p_.value_grad, p_.value_dim);
      }
    }

    const bool whole = p_.key_parts == 1;
    chunk.unpack(
        query_grads_, [scale = whole ? p_.scale : 1.0f](int) { return scale; }, p_.head_dim,
        whole ? p_.dtype : Dtype::kFloat32,
        chunk.rows_of(whole ? p_.query_grad : partial_query_grad(p_, split)));
  }

  // Packs the chunk's inputs. out_grad is scaled by the softmax's 1 / sum here, so the recomputed
  // weights need no normalising.
  void start(const QueryChunk& chunk) {
    const HeadRows stats = chunk.rows_of(p_.stats);
    const auto stat = [&](int i, int column) {
      return load<float>(stats.at(chunk.rows[i], column));
    };
    for (int i = 0; i < chunk.valid_rows; ++i) shifts_[i] = softmax_shift(stat(i, 0));
    float* const outs = query_grads_;  // Not in use yet.
    chunk.pack(
        p_.out_grad, p_.dtype, p_.value_dim, [&](int i) { return inverse_sum(stat(i, 1)); },
        out_grads_);
    chunk.pack(p_.out, p_.dtype, p_.value_dim, [](int) { return 1.0f; }, outs);
    // delta = out . out_grad must round exactly as value . out_grad does. Where one key has all the
    // weight the two are then equal, and the logits' gradient is exactly zero.
    for (int row = 0; row < chunk.valid_rows; row += kLanes) {
      store(deltas_ + row, paired_dot_products(p_, {outs, value_pitch_}, {out_grads_, value_pitch_},
                                               row, chunk.valid_rows, p_.value_dim));
    }
    if (p_.lse_grad) {
      // The derivative of the log-sum-exp with respect to a logit is that logit's weight. A fully
      // masked row gets no gradient.
      const HeadRows lse_grads = chunk.rows_of(p_.lse_grad);
      for (int i = 0; i < chunk.valid_rows; ++i) {
        if (stat(i, 1) != 0) deltas_[i] -= load<float>(lse_grads.at(chunk.rows[i])) / stat(i, 1);
      }
    }
    fill_zero(query_grads_, sizeof(float) * chunk.valid_rows * key_pitch_);
    chunk.pack(
        p_.query, p_.dtype, p_.head_dim, [scale = p_.scale](int) { return scale; }, queries_);
  }

  void run_keys(const QueryChunk& chunk, int split, const Logits& logits, const BiasGrad& bias_grad,
                Range keys, float* key_grads, float* value_grads) {
    bool keys_are_loaded = false;
    logits.for_each_tile(keys, kBlockRows, [&](const Tile& tile, Visible visible) {
      if (visible == Visible::kNone) {
        if (p_.bias_grad) bias_grad.clear(tile);
        return;
      }
      if (!keys_are_loaded) {
        keys_.read(chunk, keys, chunk.valid_rows);
        keys_.prepare_dot_products();
        values_.read(chunk, keys);
        values_.prepare_dot_products();
        keys_are_loaded = true;
      }
      const FloatRows queries = FloatRows{queries_, key_pitch_}.from_row(tile.first_row);
      const FloatRows out_grads = FloatRows{out_grads_, value_pitch_}.from_row(tile.first_row);
      if (p_.bias) logits.prefetch(tile, p_.bias, p_.bias_dtype, prefetcher_);
      keys_.dot_products(tile, queries, weights_, prefetcher_);
      logits.apply(tile, visible, weights_, slopes_);
      if (p_.bias_grad) logits.prefetch(tile, p_.bias_grad, Dtype::kFloat32, prefetcher_);
      values_.dot_products(tile, out_grads, grads_, prefetcher_);
      differentiate(logits, tile);
      if (p_.bias_grad) bias_grad.add(tile, grads_);
      if (score_function_) score_function_.pull_back(chunk, tile, split, grads_);
      if (p_.softcap != 0) {
        tile.for_each_vector(
            [&](int, int at) { store(grads_ + at, load(grads_ + at) * load(slopes_ + at)); });
      }
      tile.clear_unseen(weights_);
      tile.clear_unseen(grads_);
      sum_over_queries(tile, weights_, out_grads, p_.value_dim, value_grads, prefetcher_);
      sum_over_queries(tile, grads_, queries, p_.head_dim, key_grads, prefetcher_);
      keys_.sum_over_keys(tile, grads_, nullptr, query_grads_ + tile.first_row * key_pitch_,
                          prefetcher_);
    });
  }

  // In place, turns the logits in weights_ into attention weights after dropout, and the gradient
  // of the weights in grads_ into the gradient of the logits.
  void differentiate(const Logits& logits, const Tile tile) const {
    float *const weights = weights_, *const grads = grads_;
    if (p_.seeds) {
      logits.for_each_dropout_vector(
          tile, [factors = dropout_, scale = splat(p_.dropout_scale)](int at, Ints kept) {
            store(factors + at, kept ? scale : Floats{});
          });
    }
    const float* const dropout = p_.seeds ? dropout_ : nullptr;
    for (int row = 0; row < tile.row_count; ++row) {
      const float shift = shifts_[tile.first_row + row], delta = deltas_[tile.first_row + row];
      if (dropout) {
        tile.for_each_weight(row, weights, shift, [=](int at, Floats weight) {
          const Floats factor = load(dropout + at);
          store(weights + at, weight * factor);
          store(grads + at, weight * (load(grads + at) * factor - delta));
        });
      } else {
        tile.for_each_weight(row, weights, shift, [=](int at, Floats weight) {
          store(weights + at, weight);
          store(grads + at, weight * (load(grads + at) - delta));
        });
      }
    }
  }

  void write_sink_grads(const QueryChunk& chunk) const {
    const HeadRows to = chunk.rows_of(p_.sink_grad), sinks = chunk.rows_of(p_.sinks);
    for (int i = 0; i < chunk.place.rows; ++i) {
      const QueryRow& row = chunk.rows[i];
      const float sink = load<float>(sinks.at(row));
      store(to.at(row),
            i < chunk.valid_rows ? -exp(splat(sink - shifts_[i]))[0] * deltas_[i] : 0.0f);
    }
  }

  void write_key_rows(const float* from, const ChunkPlace& place, Range keys, const Tensor& tensor,
                      int dim) const {
    const Matrix to = tensor.matrix(place.example, place.key_head);
    const Dtype dtype = p_.dtype;
    for (int key = keys.begin; key < keys.end; ++key, from += pitch(dim))
      unpack_row(from, 1.0f, dim, dtype, to.row(key));
  }

  const Params& p_;
  const int chunk_rows_, key_pitch_, value_pitch_;
  const i64 chunks_;
  Prefetcher prefetcher_;
  KeyTile keys_, values_;
  QueryRow* const rows_;
  float *const queries_, *const out_grads_, *const query_grads_, *const shifts_, *const deltas_;
  float *const weights_, *const grads_, *const slopes_, *const dropout_;
  float *const key_grads_, *const value_grads_;
  ScoreFunction score_function_;
  MaskFunction mask_function_;
};

inline Stage backward_stage(const Params& p) {
  return stage_of<Backward>(p, i64{BiasGroups(p, p.key_heads).count()} * p.key_parts,
                            balanced_chunk_rows(p, Backward::kBlockRows));
}

}  // namespace
}  // namespace jaxattn::cpu
