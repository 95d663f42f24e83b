// The one register-tiled matrix product behind all seven products of attention.
#pragma once

#include "cpu_ffi/vector.h"

namespace jaxattn::cpu {
namespace {

// 6 x 4 (or 6 x 2) sums, a row of the right operand and one broadcast fill the register file.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;

// C[i][j] = sum over k of A[i][k] * B[k][j]. A is read one scalar at a time, so it may be a
// transposed view. Rows of B and C are whole vectors.
struct Product {
  const float* a;
  i64 a_row_stride, a_depth_stride;
  const float* b;
  i64 b_stride;
  float* c;
  i64 c_stride;
  int rows, columns, depth;
  const float* c_factors = nullptr;  // One per row, for Update::kRescale.
};

enum class Update { kAssign, kAdd, kRescale };

template <Update kUpdate, int kRows, int kVectors>
void multiply_tile(const Product& product, int row, int column) {
  const i64 a_row_stride = product.a_row_stride, a_depth_stride = product.a_depth_stride;
  const i64 b_stride = product.b_stride, c_stride = product.c_stride;
  const float* a = product.a + row * a_row_stride;
  const float* b = product.b + column;
  float* c = product.c + row * c_stride + column;
  const float* factors = product.c_factors;

  // Summing from zero, and only then adding C, keeps rounding errors small over long sequences.
  Floats sums[kRows][kVectors] = {};
  int remaining = product.depth;
  do {
    Floats b_row[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) b_row[v] = load(b + v * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const Floats factor = splat(a[i * a_row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[i][v] += factor * b_row[v];
    }
    a += a_depth_stride;
    b += b_stride;
  } while (--remaining > 0);

#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* to = c + i * c_stride + v * kLanes;
      if constexpr (kUpdate == Update::kAssign) store(to, sums[i][v]);
      if constexpr (kUpdate == Update::kAdd) add_to(to, sums[i][v]);
      if constexpr (kUpdate == Update::kRescale)
        store(to, load(to) * factors[row + i] + sums[i][v]);
    }
  }
}

template <Update kUpdate, int kRows = kTileRows, int kVectors = kTileVectors>
JAXATTN_INLINE void multiply_tile_of_size(const Product& product, int row, int column, int rows,
                                          int vectors) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return multiply_tile_of_size<kUpdate, kRows, kVectors - 1>(product, row, column, rows,
                                                                 vectors);
    }
  }
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      return multiply_tile_of_size<kUpdate, kRows - 1, kVectors>(product, row, column, rows,
                                                                 kVectors);
    }
  }
  multiply_tile<kUpdate, kRows, kVectors>(product, row, column);
}

// The depth must be at least 1.
template <Update kUpdate>
void multiply(const Product& product) {
  for (int column = 0; column < product.columns;) {
    // Even panels: five vectors go as 3 + 2, because a panel of one is bound by its loads.
    const int left = ceil_div(product.columns - column, kLanes);
    const int vectors = ceil_div(left, ceil_div(left, kTileVectors));
    for (int row = 0; row < product.rows; row += kTileRows) {
      multiply_tile_of_size<kUpdate>(product, row, column, product.rows - row, vectors);
    }
    column += vectors * kLanes;
  }
}

}  // namespace
}  // namespace jaxattn::cpu
