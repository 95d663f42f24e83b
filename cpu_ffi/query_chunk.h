// A chunk is the query rows that a thread works on at once. The heads that share a key head are
// stacked, so that one pass over the keys serves them all: row r is query r / group of the group's
// head r % group.
#pragma once

#include "cpu_ffi/pack.h"
#include "cpu_ffi/prefetch.h"

namespace jaxattn::cpu {
namespace {

// Scores are computed for this many keys at a time. Each SIMD lane holds a different key.
constexpr int kKeyTile = 128;

JAXATTN_INLINE i64 stacked_rows(const Params& p) { return i64{p.queries} * p.group_size(); }

// Returns a chunk size that divides the stacked rows about evenly into whole blocks. A chunk stays
// in or near L2 while all the keys stream past.
inline int balanced_chunk_rows(const Params& p, int block_rows) {
  const i64 rows = stacked_rows(p), largest = p.head_dim + p.value_dim <= 160 ? 768 : 384;
  const i64 even = ceil_div(rows, ceil_div(rows, largest));
  return static_cast<int>(lesser(rows, round_up<i64>(even, block_rows)));
}

// Identifies a chunk: its example, its key head and its range of stacked rows.
struct ChunkPlace {
  Example example;
  int key_head;
  i64 first_row;
  int rows;

  static ChunkPlace of(const Params& p, const Example& example, int key_head, i64 number,
                       int chunk_rows) {
    const i64 first = number * chunk_rows, rows = lesser<i64>(chunk_rows, stacked_rows(p) - first);
    return {example, key_head, first, static_cast<int>(rows)};
  }

  Range queries(const Params& p) const {
    const i64 group = p.group_size();
    return {static_cast<int>(first_row / group),
            static_cast<int>(ceil_div(first_row + rows, group))};
  }

  // Prefetches the chunk's rows of an operand that has one row per query.
  void prefetch_queries(const Params& p, const Tensor& tensor, int dim, Prefetcher& to) const {
    const int group = p.group_size();
    if (rows < group) return;
    const Range range = queries(p);
    for (int head = key_head * group; head < (key_head + 1) * group; ++head)
      to.add(tensor.matrix(example, head), range, dim * byte_width(p.dtype));
  }

  // Prefetches some rows of an operand that has one row per key.
  void prefetch_keys(const Params& p, const Tensor& tensor, Range keys, int dim,
                     Prefetcher& to) const {
    to.add(tensor.matrix(example, key_head), keys, dim * byte_width(p.dtype));
  }

  // The first keys that the chunk reads, unless a mask hides them.
  Range first_keys(const Params& p) const {
    const Range seen = Band::of(p, example, load<int>).keys_seen_by(queries(p));
    return seen.empty() ? Range{0, 0} : seen & tile_range(seen.begin / kKeyTile, kKeyTile);
  }
};

struct QueryRow {
  int query, head;
  // The keys that lengths, causality and the window leave visible. Neither end of the range
  // decreases from one valid row to the next.
  Range keys;
};

// One example of an operand that has heads and queries.
class HeadRows {
 public:
  HeadRows() = default;
  HeadRows(const Tensor& tensor, const Example& example)
      : matrix_(tensor.matrix(example)), head_stride_(tensor.head_stride) {}

  JAXATTN_INLINE char* at(const QueryRow& row, int column = 0) const {
    return matrix_.at(row.query, column) + row.head * head_stride_;
  }

 private:
  Matrix matrix_;
  i64 head_stride_;
};

class QueryChunk {
 public:
  // Lists the rows in `storage`.
  QueryChunk(const Params& p, const ChunkPlace& where, QueryRow* storage)
      : place(where), rows(storage) {
    const Band band = Band::of(p, place.example, load<int>);
    const Range keys = unpadded_keys(p, {0, band.keys});
    needs_mask = p.mask && (!mask_marks_padding(p) || has_holes(p, keys));
    const int group = p.group_size();
    int query = static_cast<int>(place.first_row / group);
    int member = static_cast<int>(place.first_row % group);
    for (int i = 0; i < place.rows; ++i) {
      const int begin = clamp(query + band.lowest, keys.begin, keys.end);
      const int end = query < band.queries ? clamp(query + band.highest + 1, begin, keys.end) : 0;
      storage[i] = {query, place.key_head * group + member, {lesser(begin, end), end}};
      valid_rows += query < band.queries;
      if (++member == group) member = 0, ++query;
    }
  }

  HeadRows rows_of(const Tensor& tensor) const { return {tensor, place.example}; }

  Range keys_seen() const {
    return valid_rows ? Range{rows[0].keys.begin, rows[valid_rows - 1].keys.end} : Range{0, 0};
  }

  // to[i] = factor(i) * (row i of the operand), for the valid rows.
  template <class Factor>
  void pack(const Tensor& tensor, Dtype dtype, int dim, Factor factor, float* to) const {
    const HeadRows from = rows_of(tensor);
    const int stride = pitch(dim);
    for (int i = 0; i < valid_rows; ++i)
      pack_row(from.at(rows[i]), dtype, dim, factor(i), to + i * stride);
  }

  // The reverse of pack(). Rows past the valid ones become zero.
  template <class Factor>
  void unpack(const float* from, Factor factor, int dim, Dtype dtype, HeadRows to) const {
    const int stride = pitch(dim);
    for (int i = 0; i < valid_rows; ++i)
      unpack_row(from + i * stride, factor(i), dim, dtype, to.at(rows[i]));
    for (int i = valid_rows; i < place.rows; ++i)
      fill_zero(to.at(rows[i]), dim * byte_width(dtype));
  }

  const ChunkPlace place;
  const QueryRow* const rows;
  int valid_rows = 0;  // The leading rows that are within the example's query length.
  // False if there is no mask, or if it hides only padding at the ends, which QueryRow::keys
  // already excludes.
  bool needs_mask;

 private:
  bool has_holes(const Params& p, Range keys) const {
    const Matrix mask = p.mask.matrix(place.example, place.key_head);
    return mask.column_stride != 1 || __builtin_memchr(mask.at(0, keys.begin), 0, keys.size());
  }

  // Trims the keys that a padding mask hides at either end.
  Range unpadded_keys(const Params& p, Range keys) const {
    if (!mask_marks_padding(p)) return keys;
    const Matrix mask = p.mask.matrix(place.example, place.key_head);
    while (!keys.empty() && !*mask.at(0, keys.end - 1)) --keys.end;
    while (!keys.empty() && !*mask.at(0, keys.begin)) ++keys.begin;
    return keys;
  }
};

}  // namespace
}  // namespace jaxattn::cpu
