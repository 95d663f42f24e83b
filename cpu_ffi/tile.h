// A tile of scores, and the parts of it that each row sees. On the diagonal of causal or windowed
// attention, products are split into groups of rows, and each group covers only the keys or queries
// that it can see.
#pragma once

#include "cpu_ffi/matmul.h"
#include "cpu_ffi/query_chunk.h"

namespace jaxattn::cpu {
namespace {

// Scores are stored as [rows][kScorePitch]. See pitch() for the padding.
constexpr int kScorePitch = kKeyTile + 16;

// On the diagonal, this many rows of a product share one range of keys or queries.
constexpr int kDiagonalGroupRows = 2 * kRegisterTileRows;

// A block of a chunk's rows against some of a key tile's keys. Column j is key `first_key + j`.
struct Tile {
  const QueryRow* rows;
  int first_row, row_count;  // Within the chunk.
  int first_key;
  Range columns;     // The columns that at least one row sees.
  bool on_diagonal;  // Whether some row sees fewer than all of them.

  Tile(const QueryChunk& chunk, Range block, Range keys)
      : first_row(block.begin),
        row_count(block.size()),
        first_key(keys.begin / kKeyTile * kKeyTile),
        columns{keys.begin - first_key, keys.end - first_key} {
    set_rows(chunk.rows + block.begin);
  }

  // Also narrows the columns to those that these rows see.
  JAXATTN_INLINE void set_rows(const QueryRow* new_rows) {
    rows = new_rows;
    columns = seen_by(0, row_count - 1);
    on_diagonal = seen_by(0).end < columns.end || seen_by(row_count - 1).begin > columns.begin;
  }

  // The columns that rows `first` to `last` see by position.
  JAXATTN_INLINE Range seen_by(int first, int last) const {
    const int begin = clamp(rows[first].keys.begin - first_key, columns.begin, columns.end);
    return {begin, clamp(rows[last].keys.end - first_key, begin, columns.end)};
  }

  JAXATTN_INLINE Range seen_by(int row) const { return seen_by(row, row); }

  // The columns of the whole vectors that hold the keys which a row sees.
  JAXATTN_INLINE Range vectors_of(int row) const {
    return whole_vectors(on_diagonal ? seen_by(row) : columns);
  }

  // Calls visit(column, offset in the tile) for each vector that holds a key which the row sees.
  template <class Visit>
  JAXATTN_INLINE void for_each_vector(int row, Visit visit) const {
    const Range seen = vectors_of(row);
    for (int j = seen.begin; j < seen.end; j += kLanes) visit(j, row * kScorePitch + j);
  }

  template <class Visit>
  JAXATTN_INLINE void for_each_vector(Visit visit) const {
    for (int row = 0; row < row_count; ++row) for_each_vector(row, visit);
  }

  // Calls visit(offset in the tile, exp(logit - shift)) for the same vectors of one row.
  template <class Visit>
  JAXATTN_INLINE void for_each_weight(int row, const float* logits, float shift,
                                      Visit visit) const {
    const Range seen = vectors_of(row);
    int at = row * kScorePitch + seen.begin, left = seen.size();
    for (; left >= 4 * kLanes; at += 4 * kLanes, left -= 4 * kLanes)
      visit_exponentials<4>(logits, at, splat(shift), visit);
    if (left & 2 * kLanes) visit_exponentials<2>(logits, at, splat(shift), visit);
    if (left & kLanes) visit_exponentials<1>(logits, at + left - kLanes, splat(shift), visit);
  }

  // Calls visit(rows, the columns that they see) for groups of rows that cover the tile.
  template <class Visit>
  JAXATTN_INLINE void for_each_row_group(Visit visit) const {
    const int step = on_diagonal ? kDiagonalGroupRows : row_count;
    for (int row = 0; row < row_count; row += step) {
      const int end = lesser(row + step, row_count);
      const Range seen = seen_by(row, end - 1);
      if (!seen.empty()) visit(Range{row, end}, seen);
    }
  }

  // Zeroes the vectors that for_each_vector() leaves out, because a product may read them.
  void clear_unseen(float* scores) const {
    if (!on_diagonal) return;
    const Range all = whole_vectors(columns);
    for (int row = 0; row < row_count; ++row, scores += kScorePitch) {
      const Range seen = vectors_of(row);
      for (int j = all.begin; j < all.end; j += kLanes) {
        if (j < seen.begin || j >= seen.end) store(scores + j, Floats{});
      }
    }
  }

  static JAXATTN_INLINE Range whole_vectors(Range range) {
    if (range.empty()) return {0, 0};
    return {range.begin & -kLanes, (range.end + kLanes - 1) & -kLanes};
  }
};

// to[key] += the sum over the rows of scores[row][key] * query_rows[row]
inline void sum_over_queries(const Tile& tile, const float* scores, FloatRows query_rows, int dim,
                             float* to, Prefetcher& prefetcher) {
  const int step = tile.on_diagonal ? kDiagonalGroupRows : tile.columns.size();
  Range rows = {0, 0};
  for (int column = tile.columns.begin; column < tile.columns.end; column += step) {
    const Range keys = {column, lesser(column + step, tile.columns.end)};
    const auto keys_of = [&](int row) { return tile.rows[row].keys; };
    while (rows.begin < tile.row_count && keys_of(rows.begin).end <= tile.first_key + keys.begin)
      ++rows.begin;
    while (rows.end < tile.row_count && keys_of(rows.end).begin < tile.first_key + keys.end)
      ++rows.end;
    if (rows.empty()) continue;
    multiply(
        {scores, 1, kScorePitch, query_rows, to, pitch(dim), keys, {0, dim}, rows, Update::kAdd},
        prefetcher);
  }
}

}  // namespace
}  // namespace jaxattn::cpu
