// The products for a few query rows, as in decoding. They are bound by memory, so they read keys
// and values in place, in the operand's own dtype, with the head dim along the lanes.
#pragma once

#include "cpu_ffi/tile.h"

namespace jaxattn::cpu {
namespace {

// With this few rows, transposing the keys would cost more than the products. These products round
// differently from those in matmul.h, and the backward pass must recompute the same logits as the
// forward pass, so the choice depends on the shape alone.
JAXATTN_INLINE bool has_few_queries(const Params& p) { return stacked_rows(p) <= 8; }

// A product with at most this many rows has too little arithmetic to overlap with a Prefetcher. It
// issues its own prefetches instead, kKeysAhead keys or values ahead of those that it reads.
constexpr int kStreamingRows = 2;
constexpr int kKeysAhead = 16;

// Multiplies kRows query rows with the rows of `keys`, which holds keys or values and is read in
// whole vectors.
template <int kRows, Dtype kDtype>
struct FewQueries {
  static constexpr int kWidth = byte_width(kDtype);

  const Matrix keys;
  const Range columns;
  const int dim;
  Prefetcher& prefetcher;

  // scores[row][key] = queries[row] . keys[key]
  void dot_products(FloatRows queries, float* scores) const {
    constexpr int kKeys = kLanes / kRows;  // One reduction gives kRows * kKeys dot products.
    constexpr int kKeysAtOnce = lesser(kKeys, 4);
    const int pieces = ceil_div(kKeysAtOnce * dim * kWidth, Prefetcher::kPieceBytes);
    const Range whole = Tile::whole_vectors(columns);
    for (int column = whole.begin; column < whole.end; column += kKeys) {
      Floats sums[kLanes];
#pragma GCC unroll 4
      for (int first = 0; first < kKeys; first += kKeysAtOnce) {
        for (int i = 0; kRows > kStreamingRows && i < pieces; ++i) prefetcher.step();
        dot_lanes<kKeysAtOnce>(queries, column + first, sums + first, kKeys);
      }
      const Floats dots = row_sums(sums);
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        __builtin_memcpy(scores + i * kScorePitch + column,
                         reinterpret_cast<const char*>(&dots) + sizeof(float) * i * kKeys,
                         sizeof(float) * kKeys);
      }
    }
  }

  // to[row] = decay[row] * to[row] + the sum over the keys of scores[row][key] * keys[key], from
  // element `d` on. A null `decay` stands for ones.
  template <int kVectors = lesser(8, kRegisters / 2 / kRows)>
  void sum_over_keys(const float* scores, const float* decay, float* to, int d = 0) const {
    for (; d + kVectors * kLanes <= padded(dim); d += kVectors * kLanes)
      sum_panel<kVectors>(scores, decay, to, d);
    if constexpr (kVectors > 1) sum_over_keys<kVectors / 2>(scores, decay, to, d);
  }

 private:
  JAXATTN_INLINE void prefetch_ahead(const char* read) const {
    if constexpr (kRows <= kStreamingRows) prefetch_to_l2(read + kKeysAhead * keys.row_stride);
  }

  // The lanes of to[row * stride + j] add up to queries[row] . keys[first + j].
  template <int kKeys>
  JAXATTN_INLINE void dot_lanes(FloatRows queries, int first, Floats* to, int stride) const {
    const char* rows[kKeys];
    Floats sums[kRows][kKeys] = {};
#pragma GCC unroll 4
    for (int j = 0; j < kKeys; ++j)
      rows[j] = keys.row(clamp(first + j, columns.begin, columns.end - 1));
    i64 d = 0;
    do {
#pragma GCC unroll 4
      for (int j = 0; j < kKeys; ++j) {
        prefetch_ahead(rows[j] + d * kWidth);
        const Floats key = load_as_floats(rows[j] + d * kWidth, kDtype);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) sums[i][j] += load(queries.row(i) + d) * key;
      }
    } while ((d += kLanes) < dim);
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kKeys; ++j) to[i * stride + j] = sums[i][j];
    }
  }

  template <int kVectors>
  JAXATTN_INLINE void sum_panel(const float* scores, const float* decay, float* to, int d) const {
    constexpr int kBytes = kVectors * kLanes * kWidth;
    constexpr int kKeysPerPiece = greater(1, Prefetcher::kPieceBytes / kBytes);
    Floats sums[kRows][kVectors] = {};
    const char* row = keys.row(columns.begin) + d * kWidth;
    for (int key = columns.begin; key < columns.end; ++key, row += keys.row_stride) {
      if (kRows > kStreamingRows && key % kKeysPerPiece == 0) prefetcher.step();
#pragma GCC unroll 8
      for (int line = 0; line < kBytes; line += kCacheLine) prefetch_ahead(row + line);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Floats value = load_as_floats(row + v * kLanes * kWidth, kDtype);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) sums[i][v] += scores[i * kScorePitch + key] * value;
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      float* out = to + i * pitch(dim) + d;
      const float factor = decay ? decay[i] : 1.0f;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v)
        store(out + v * kLanes, load(out + v * kLanes) * factor + sums[i][v]);
    }
  }
};

template <Dtype kDtype, class Visit>
JAXATTN_INLINE void for_few_queries(const Tile& tile, Matrix keys, int dim, Prefetcher& prefetcher,
                                    Visit visit) {
  int row = 0;
  for (; row + 4 <= tile.row_count; row += 4)
    visit(row, FewQueries<4, kDtype>{keys, tile.columns, dim, prefetcher});
  if (tile.row_count & 2) visit(row, FewQueries<2, kDtype>{keys, tile.columns, dim, prefetcher});
  if (tile.row_count & 1)
    visit(tile.row_count - 1, FewQueries<1, kDtype>{keys, tile.columns, dim, prefetcher});
}

// Calls visit(first row, FewQueries) for runs of four, two or one rows that cover the tile.
template <class... Arguments>
JAXATTN_INLINE void for_few_queries(Dtype dtype, Arguments&&... arguments) {
  if (dtype == Dtype::kBfloat16) return for_few_queries<Dtype::kBfloat16>(arguments...);
  if (dtype == Dtype::kFloat16) return for_few_queries<Dtype::kFloat16>(arguments...);
  for_few_queries<Dtype::kFloat32>(arguments...);
}

}  // namespace
}  // namespace jaxattn::cpu
