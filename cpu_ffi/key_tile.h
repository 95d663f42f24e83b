// One tile of the keys or of the values, and its products with a block of query rows.
#pragma once

#include "cpu_ffi/few_queries.h"
#include "cpu_ffi/tile.h"

namespace jaxattn::cpu {
namespace {

// Returns left[i] . right[i] for the kLanes rows from `first` on, rounded exactly as
// KeyTile::dot_products rounds. Only the first `count` rows of each are read.
inline Floats paired_dot_products(const Params& p, FloatRows left, FloatRows right, int first,
                                  int count, int dim) {
  Floats a[kLanes] = {}, b[kLanes], sums = {};
  if (has_few_queries(p)) {
    for (int i = 0; i < lesser(kLanes, count - first); ++i) {
      for (int d = 0; d < dim; d += kLanes)
        a[i] += load(left.row(first + i) + d) * load(right.row(first + i) + d);
    }
    return row_sums(a);
  }
  for (int d = 0; d < dim; d += kLanes) {
    load_transposed(left, {0, count}, first, d, a);
    load_transposed(right, {0, count}, first, d, b);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) sums += a[i] * b[i];
  }
  return sums;
}

class KeyTile {
 public:
  // `tensor` is the key or the value.
  KeyTile(const Params& p, const Tensor& tensor, int dim, Arena& arena)
      : p_(p),
        tensor_(tensor),
        dim_(dim),
        few_queries_(has_few_queries(p)),
        transposed_pitch_(pitch(lesser(p.keys, kKeyTile))),
        packed_(arena.take(lesser(p.keys, kKeyTile) * pitch(dim))),
        transposed_(arena.take(few_queries_ ? 0 : padded(dim) * transposed_pitch_)) {}

  // Prepares `keys`, which lie in one tile. They are read in place if possible, and otherwise
  // packed. `readers` is the number of query rows for which sum_over_keys() will read them: for
  // many rows, packing is faster. Keys that a padding mask hides become zero.
  void read(const QueryChunk& chunk, Range keys, int readers = 0) {
    constexpr int kMaxReadersInPlace = 32;
    const ChunkPlace& place = chunk.place;
    const int first_key = keys.begin / kKeyTile * kKeyTile;
    columns_ = {keys.begin - first_key, keys.end - first_key};
    const Matrix from = tensor_.matrix(place.example, place.key_head);
    const bool masked = chunk.needs_mask && mask_marks_padding(p_);
    const Matrix mask = masked ? p_.mask.matrix(place.example, place.key_head) : Matrix{};
    const int dim = dim_, stride = pitch(dim);
    const Dtype dtype = p_.dtype;
    bool in_place = readers <= kMaxReadersInPlace && dim % kLanes == 0 &&
                    (few_queries_ || dtype == Dtype::kFloat32);
    for (int key = keys.begin; masked && in_place && key < keys.end; ++key)
      in_place = *mask.at(0, key);
    if (in_place) {
      rows_ = {from.row(first_key), from.row_stride, from.column_stride};
      dtype_ = dtype;
      return;
    }
    rows_ = {reinterpret_cast<char*>(packed_), i64{sizeof(float)} * stride, sizeof(float)};
    dtype_ = Dtype::kFloat32;
    const int prefetched_bytes = chunk.valid_rows <= kStreamingRows ? dim * byte_width(dtype) : 0;
    float* to = packed_ + columns_.begin * stride;
    for (int key = keys.begin; key < keys.end; ++key, to += stride) {
      for (int i = 0; i < prefetched_bytes; i += kCacheLine)
        prefetch_to_l2(from.row(key + kKeysAhead) + i);
      if (masked && !*mask.at(0, key)) {
        fill_zero(to, sizeof(float) * padded(dim));
      } else {
        pack_row(from.row(key), dtype, dim, 1.0f, to);
      }
    }
  }

  // Call this once after read(), before dot_products().
  void prepare_dot_products() {
    if (few_queries_) return;
    const Range columns = columns_, whole = Tile::whole_vectors(columns);
    const FloatRows rows = float_rows();
    const int dim = dim_, stride = transposed_pitch_;
    for (int column = whole.begin; column < whole.end; column += kLanes) {
      float* to = transposed_ + column;
      for (int d = 0; d < dim; d += kLanes) {
        Floats square[kLanes];
        load_transposed(rows, columns, column, d, square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i, to += stride) store(to, square[i]);
      }
    }
  }

  // scores[row][key] = queries[row] . keys[key], at least for the keys that each row sees.
  void dot_products(const Tile& tile, FloatRows queries, float* scores,
                    Prefetcher& prefetcher) const {
    if (few_queries_) {
      return for_few_queries(dtype_, tile, rows_, dim_, prefetcher, [&](int row, auto products) {
        products.dot_products(queries.from_row(row), scores + row * kScorePitch);
      });
    }
    tile.for_each_row_group([&](Range rows, Range seen) {
      multiply({queries.data,
                queries.stride,
                1,
                {transposed_, transposed_pitch_},
                scores,
                kScorePitch,
                rows,
                seen,
                {0, dim_},
                Update::kAssign},
               prefetcher);
    });
  }

  // to[row] += the sum over the keys of scores[row][key] * keys[key]. If `decay` is given, it first
  // scales to[row]. A row that sees no key of the tile may be skipped, as it has nothing to
  // rescale.
  void sum_over_keys(const Tile& tile, const float* scores, const float* decay, float* to,
                     Prefetcher& prefetcher) const {
    if (few_queries_) {
      return for_few_queries(dtype_, tile, rows_, dim_, prefetcher, [&](int row, auto products) {
        products.sum_over_keys(scores + row * kScorePitch, decay ? decay + row : nullptr,
                               to + row * pitch(dim_));
      });
    }
    tile.for_each_row_group([&](Range rows, Range seen) {
      multiply({scores,
                kScorePitch,
                1,
                float_rows(),
                to,
                pitch(dim_),
                rows,
                {0, dim_},
                seen,
                decay ? Update::kRescale : Update::kAdd,
                decay},
               prefetcher);
    });
  }

 private:
  FloatRows float_rows() const {
    return {reinterpret_cast<const float*>(rows_.data), rows_.row_stride / i64{sizeof(float)}};
  }

  const Params& p_;
  const Tensor& tensor_;
  const int dim_;
  const bool few_queries_;
  const int transposed_pitch_;
  float *const packed_, *const transposed_;
  Range columns_ = {};
  Matrix rows_ = {};  // Row j belongs to the tile's column j.
  Dtype dtype_ = {};  // Of rows_.
};

}  // namespace
}  // namespace jaxattn::cpu
