// Sums a tile of gradients into a term's gradient: along rows, columns or diagonals. The task that
// owns a head adds its tiles in order, into a result that the handler has zeroed.
#pragma once

#include "cpu_ffi/tile.h"

namespace jaxattn::cpu {
namespace {

constexpr int kMaxTileRows = 96;

// Returns the tensor into which a split adds its gradient for a term. Splits have disjoint keys but
// share queries and diagonals, so for those kinds of term each split after the first has its own
// vector per head in Params::term_grad_parts.
inline Tensor term_grad_of_split(const Params& p, int slot, int split) {
  const TermKind kind = p.term_kinds[slot];
  if (split == 0 || !is_shared_by_splits(p, slot)) return p.term_grads[slot];
  const i64 part =
      i64{split - 1} * shared_term_grads(p, kMaxTermGrads) + shared_term_grads(p, slot);
  Tensor tensor = {};
  tensor.column_stride = kind == TermKind::kDiagonal ? sizeof(float) : 0;
  tensor.row_stride = kind == TermKind::kDiagonal ? -tensor.column_stride : i64{sizeof(float)};
  tensor.head_stride = sizeof(float) * (i64{p.queries} + p.keys);
  i64 stride = tensor.head_stride * p.heads;
  for (int axis = kMaxBatchRank - 1; axis >= 0; stride *= p.batch_shape[axis--])
    tensor.batch_stride[axis] = stride;
  tensor.data = p.term_grad_parts.data + part * stride + (p.queries - 1) * tensor.column_stride;
  return tensor;
}

JAXATTN_INLINE void add_floats(char* to, const float* from, Range range) {
  auto* __restrict sums = reinterpret_cast<float*>(to);
  for (int j = range.begin; j < range.end; ++j) sums[j] += from[j];
}

inline void add_row_sums(const Tile tile, HeadRows to, const float* grads) {
  for (int first = 0; first < tile.row_count; first += kLanes) {
    const int count = lesser(kLanes, tile.row_count - first);
    Floats partial[kLanes] = {};
    for (int i = 0; i < count; ++i)
      tile.for_each_vector(first + i, [&](int, int at) { partial[i] += load(grads + at); });
    const Floats sums = row_sums(partial);
    for (int i = 0; i < count; ++i) {
      char* const at = to.at(tile.rows[first + i]);
      store(at, load<float>(at) + sums[i]);
    }
  }
}

// With `shift` 0 this sums columns, and with 1 diagonals. Summing the tile on its own first keeps
// rounding errors small over long sequences.
inline void add_column_sums(const Tile tile, int group, int shift, HeadRows to,
                            const float* grads) {
  for (int first = 0; first < lesser(group, tile.row_count); ++first) {
    // Rows that are `group` apart share a head. Offsets count from the last of them.
    const int later_rows = (tile.row_count - 1 - first) / group;
    float sums[kKeyTile + kMaxTileRows] = {};
    for (int row = first, left = later_rows; left >= 0; row += group, --left) {
      float* const shifted = sums + left * shift;
      tile.for_each_vector(row, [=](int j, int at) { add_to(shifted + j, load(grads + at)); });
    }
    add_floats(to.at(tile.rows[first + later_rows * group], tile.first_key), sums,
               {tile.columns.begin, tile.columns.end + later_rows * shift});
  }
}

inline void add_term_grad(const Params& p, const QueryChunk& chunk, const Tile& tile, int slot,
                          int split, const float* grads) {
  const HeadRows to = chunk.rows_of(term_grad_of_split(p, slot, split));
  const TermKind kind = p.term_kinds[slot];
  if (kind == TermKind::kQuery) return add_row_sums(tile, to, grads);
  if (kind != TermKind::kDense)
    return add_column_sums(tile, p.group_size(), kind == TermKind::kDiagonal, to, grads);
  for (int row = 0; row < tile.row_count; ++row, grads += kScorePitch)
    add_floats(to.at(tile.rows[row], tile.first_key), grads, tile.seen_by(row));
}

// Adds one head's later splits to its first, in order.
inline void sum_term_grad_splits(const Params& p, const Example& example, int head) {
  for (int slot = 0; slot < kMaxTermGrads; ++slot) {
    for (int split = 1; split < p.key_parts && is_shared_by_splits(p, slot); ++split) {
      const Matrix to = p.term_grads[slot].matrix(example, head);
      const Matrix from = term_grad_of_split(p, slot, split).matrix(example, head);
      const auto add = [&](int query, int key) {
        store(to.at(query, key), load<float>(to.at(query, key)) + load<float>(from.at(query, key)));
      };
      for (int query = 0; query < p.queries; ++query) add(query, 0);
      for (int key = 1; key < p.keys && p.term_kinds[slot] == TermKind::kDiagonal; ++key)
        add(0, key);
    }
  }
}

}  // namespace
}  // namespace jaxattn::cpu
