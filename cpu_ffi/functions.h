// Applies a call's score function and mask function to tiles, and backpropagates through the score
// function. A slope is a partial derivative of that function's result.
#pragma once

#include "cpu_ffi/interpreter.h"
#include "cpu_ffi/term_grads.h"

namespace jaxattn::cpu {
namespace {

static_assert(kKeyTile == kMaskBlock, "a row of a tile lies in one block of the mask");

class MaskFunction {
 public:
  MaskFunction(const Params& p, int tile_rows, Arena& arena)
      : p_(p),
        program_(p, p.programs ? p.programs->mask : Program{}, arena),
        visible_flags_(arena.take<int>(program_ ? tile_rows * kScorePitch : 0)),
        trimmed_(arena.take<QueryRow>(program_ ? tile_rows : 0)) {}

  explicit operator bool() const { return static_cast<bool>(program_); }

  void start(const QueryChunk& chunk) {
    program_.start(chunk);
    if (program_) blocks_ = chunk.rows_of(p_.blocks);
  }

  // Evaluates the mask for a tile, and returns whether any score is visible. If so, it may narrow
  // the tile, and the next call of hide() must be for that tile.
  bool evaluate_tile(Tile& tile) {
    int lowest = kVisibleBlock, highest = kHiddenBlock;
    for (int row = 0; row < tile.row_count; ++row) {
      lowest = lesser(lowest, state_of(tile, row));
      highest = greater(highest, state_of(tile, row));
    }
    hides_any_score_ = lowest != kVisibleBlock;
    if (!hides_any_score_ || highest == kHiddenBlock) return !hides_any_score_;

    Range seen = {kKeyTile, 0};
    for (int row = 0; row < tile.row_count; ++row) {
      const Range own = evaluate_row(tile, row);
      trimmed_[row] = {tile.rows[row].query, tile.rows[row].head, own};
      seen = {lesser(seen.begin, own.begin), greater(seen.end, own.end)};
    }
    if (seen.empty()) return false;
    // A bias gradient must be written for every key in the band, so its tile stays whole.
    if (!p_.bias_grad) trim(tile, seen.begin);
    return true;
  }

  void hide(const Tile tile, float* scores) const {
    if (!hides_any_score_) return;
    tile.for_each_vector([scores, visible_flags = visible_flags_](int, int at) {
      store(scores + at,
            load<Ints>(visible_flags + at) != 0 ? load(scores + at) : splat(negative_infinity()));
    });
  }

 private:
  // Fills a row of visible_flags_, and returns the columns from its first visible vector to its
  // last.
  JAXATTN_INLINE Range evaluate_row(const Tile& tile, int row) {
    const int state = state_of(tile, row);
    Range columns = tile.vectors_of(row);
    if (state == kPartialBlock && !columns.empty())
      program_.run(tile.rows[row], tile.first_key, columns);
    int* const visible_flags = visible_flags_ + row * kScorePitch;
    for (int j = columns.begin; j < columns.end; j += kLanes) {
      store(visible_flags + j, state == kPartialBlock ? load<Ints>(program_.output(0) + j)
                                                      : Ints{} + (state == kVisibleBlock));
    }
    while (!columns.empty() && !any(load<Ints>(visible_flags + columns.begin)))
      columns.begin += kLanes;
    while (!columns.empty() && !any(load<Ints>(visible_flags + columns.end - kLanes)))
      columns.end -= kLanes;
    columns = columns & tile.seen_by(row);
    return columns.empty() ? Range{kKeyTile, 0} : columns;
  }

  // Narrows the tile to the tightest ranges of keys whose ends never decrease from row to row. The
  // products then skip a hidden corner as they do for is_causal.
  void trim(Tile& tile, int first_column) {
    for (int row = 0, end = first_column; row < tile.row_count; ++row) {
      end = greater(end, trimmed_[row].keys.end);
      trimmed_[row].keys.end = end;
    }
    for (int row = tile.row_count - 1, begin = kKeyTile; row >= 0; --row) {
      Range& keys = trimmed_[row].keys;
      begin = lesser(begin, keys.begin);
      keys = {tile.first_key + lesser(begin, keys.end), tile.first_key + keys.end};
    }
    tile.set_rows(trimmed_);
  }

  JAXATTN_INLINE int state_of(const Tile& tile, int row) const {
    const QueryRow block = {tile.rows[row].query / kMaskBlock, tile.rows[row].head, {}};
    return load<int>(blocks_.at(block, tile.first_key / kMaskBlock));
  }

  const Params& p_;
  Interpreter program_;
  int* const visible_flags_;
  QueryRow* const trimmed_;
  HeadRows blocks_;
  bool hides_any_score_ = false;
};

class ScoreFunction {
 public:
  ScoreFunction(const Params& p, int tile_rows, Arena& arena)
      : p_(p), program_(p, p.programs ? p.programs->score : Program{}, arena) {
    if (!program_ || !p.out_grad) return;
    for (int slot = -1; slot < kMaxTermGrads; ++slot) {
      if (slot >= 0 && !p.term_grads[slot]) continue;
      const bool is_one = program_.output_is_one(1 + slope_count_);
      slopes_[slope_count_++] = {slot, is_one ? nullptr : arena.take(tile_rows * kScorePitch)};
    }
  }

  explicit operator bool() const { return static_cast<bool>(program_); }

  void start(const QueryChunk& chunk) { program_.start(chunk); }

  // In the backward pass it keeps the slopes for pull_back().
  void apply(const Tile tile, float* scores) {
    for (int row = 0; row < tile.row_count; ++row) {
      const Range columns = tile.vectors_of(row);
      if (columns.empty()) continue;
      program_.run(tile.rows[row], tile.first_key, columns, scores + row * kScorePitch);
      const auto keep = [&](const float* from, float* to) {
        tile.for_each_vector(row, [=](int j, int at) { store(to + at, load(from + j)); });
      };
      // The slopes are saved first, because one of them may be the input score, which is
      // overwritten next.
      for (int i = 0; i < slope_count_; ++i) {
        if (slopes_[i].values) keep(program_.output(1 + i), slopes_[i].values);
      }
      keep(program_.output(0), scores);
    }
  }

  // Adds to the terms' gradients, and turns `grads` from the gradient of the function's output into
  // that of its input scores.
  void pull_back(const QueryChunk& chunk, const Tile tile, int split, float* grads) const {
    for (int i = slope_count_ - 1; i >= 0; --i) {
      const auto [slot, slopes] = slopes_[i];
      float* const products = slopes && slot >= 0 ? slopes : grads;
      if (slopes) {
        // A hidden score has no gradient, even where its slope is not finite.
        tile.for_each_vector([=, slopes = slopes](int, int at) {
          const Floats grad = load(grads + at);
          store(products + at, grad == 0.0f ? grad : grad * load(slopes + at));
        });
      }
      if (slot >= 0) add_term_grad(p_, chunk, tile, slot, split, products);
    }
  }

 private:
  struct Slope {
    int slot;       // -1 for the score.
    float* values;  // A tile, or null if the slope is always 1.
  };

  const Params& p_;
  Interpreter program_;
  Slope slopes_[1 + kMaxTermGrads];
  int slope_count_ = 0;
};

}  // namespace
}  // namespace jaxattn::cpu
