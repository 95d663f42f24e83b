// Which keys a query may see by position: lengths, causality and windows are one diagonal band.
#pragma once

#include "common_ffi/params.h"

namespace jaxattn {

struct Range {
  int begin, end;

  JAXATTN_INLINE int size() const { return end - begin; }
  JAXATTN_INLINE bool empty() const { return end <= begin; }
  JAXATTN_INLINE Range operator&(Range other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
  // Returns the indices of the tiles, of `tile` positions each, that overlap this range.
  JAXATTN_INLINE Range tiles(int tile) const {
    return empty() ? Range{0, 0} : Range{begin / tile, ceil_div(end, tile)};
  }
};

JAXATTN_INLINE Range tile_range(int number, int tile) {
  return {number * tile, (number + 1) * tile};
}

// A mask that is shared by all the queries which read a key marks padding. Kernels load zeros for
// the keys and values that it hides, so that a NaN there reaches no product.
JAXATTN_INLINE bool mask_marks_padding(const Params& p) {
  return p.mask && p.mask.row_stride == 0 && (p.mask.head_stride == 0 || p.heads == p.key_heads);
}

// Query i sees key j if both are within their lengths and lowest <= j - i <= highest.
struct Band {
  int queries, keys, lowest, highest;

  // `read` loads an int32 from an operand's memory.
  template <class Read>
  static JAXATTN_INLINE Band of(const Params& p, const Example& example, Read read) {
    const int queries = p.query_lengths ? read(p.query_lengths.matrix(example).data) : p.queries;
    const int keys = p.key_lengths ? read(p.key_lengths.matrix(example).data) : p.keys;
    const i64 offset = p.query_offset ? read(p.query_offset.matrix(example).data) : 0;
    return {clamp(queries, 0, p.queries), clamp(keys, 0, p.keys),
            static_cast<int>(clamp<i64>(offset - p.window_left, -p.queries, p.keys)),
            static_cast<int>(clamp<i64>(offset + p.window_right, -p.queries, p.keys))};
  }

  JAXATTN_INLINE bool sees(int query, int key) const {
    return query < queries && key < keys && key - query >= lowest && key - query <= highest;
  }

  JAXATTN_INLINE bool sees_all(Range query, Range key) const {
    return sees(query.end - 1, key.begin) && sees(query.begin, key.end - 1);
  }

  JAXATTN_INLINE Range keys_seen_by(Range query) const {
    query = query & Range{0, queries};
    if (query.empty()) return {0, 0};
    return Range{query.begin + lowest, query.end + highest} & Range{0, keys};
  }

  JAXATTN_INLINE Range queries_seeing(Range key) const {
    key = key & Range{0, keys};
    if (key.empty()) return {0, 0};
    return Range{key.begin - highest, key.end - lowest} & Range{0, queries};
  }
};

}  // namespace jaxattn
