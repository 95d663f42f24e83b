// The register-tiled matrix product behind the seven products of attention.
#pragma once

#include "cpu_ffi/pack.h"
#include "cpu_ffi/prefetch.h"

namespace jaxattn::cpu {
namespace {

// C is cut into panels of columns, and each panel into register tiles of this many rows.
constexpr int kRegisterTileRows = 6;

// Returns a register tile's width in vectors. Its sums, a row of B and one broadcast element of A
// fill the register file: 6 x 4 vectors with 32 registers, and 6 x 2 or 4 x 3 with 16.
constexpr int widest_panel(int rows) { return kRegisters == 32 ? 4 : rows <= 4 ? 3 : 2; }

enum class Update { kAssign, kAdd, kRescale };

// C[i][j] = sum over k of A[i][k] * B[k][j], for i in `rows`, j in `columns` (widened to whole
// vectors) and k in `depth`. A is read one scalar at a time, so it may be a transposed view.
struct Product {
  const float* a;
  i64 a_row_stride, a_depth_stride;
  FloatRows b;
  float* c;
  i64 c_stride;
  Range rows, columns, depth;
  Update update;
  const float* c_factors = nullptr;  // One per row, for Update::kRescale.
};

// A register tile: kRows by kVectors sums, and its current position in A and B.
template <int kRows, int kVectors>
struct RegisterTile {
  const float *a, *b;
  const i64 a_row_stride, a_depth_stride, b_stride;
  // Summing from zero, and only then adding C, keeps rounding errors small over long sequences.
  Floats sums[kRows][kVectors] = {};

  // Adds the outer product of a column of A and a row of B.
  JAXATTN_INLINE void step() {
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
  }

  // With large head dims, C has left L2 by the time that it is added to again.
  JAXATTN_INLINE void prefetch(const float* c, i64 c_stride) const {
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i, c += c_stride) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors * kLanes; j += kCacheLine / sizeof(float))
        __builtin_prefetch(c + j);
    }
  }

  // Stores updated(row, address, sum) for each sum.
  template <class Updated>
  JAXATTN_INLINE void write(float* c, i64 c_stride, Updated updated) const {
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i, c += c_stride) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        store(c + v * kLanes, updated(i, c + v * kLanes, sums[i][v]));
    }
  }
};

// Multiplies `tile_count` register tiles, one below the other.
template <int kRows, int kVectors>
__attribute__((noinline)) void multiply_tiles(const Product& product, int row, int column,
                                              int tile_count, Prefetcher& prefetcher) {
  const int steps_per_piece =
      greater(1, prefetcher.multiply_adds_per_piece / (kRows * kVectors * kLanes));
  const i64 a_row_stride = product.a_row_stride, a_depth_stride = product.a_depth_stride;
  const i64 b_stride = product.b.stride, c_stride = product.c_stride;
  const int depth = product.depth.size();
  const float* a = product.a + row * a_row_stride + product.depth.begin * a_depth_stride;
  const float* const b = product.b.row(product.depth.begin) + column;
  float* c = product.c + row * c_stride + column;
  for (; tile_count > 0;
       --tile_count, row += kRows, a += kRows * a_row_stride, c += kRows * c_stride) {
    RegisterTile<kRows, kVectors> tile = {a, b, a_row_stride, a_depth_stride, b_stride};
    if (product.update != Update::kAssign) tile.prefetch(c, c_stride);
    int left = depth;
    while (!prefetcher.empty() && left > 0) {
      prefetcher.step();
      int steps = lesser(left, steps_per_piece);
      left -= steps;
      do {
        tile.step();
      } while (--steps);
    }
    for (; left; --left) tile.step();

    if (product.update == Update::kAssign) {
      tile.write(c, c_stride, [](int, const float*, Floats sum) { return sum; });
    } else if (product.update == Update::kAdd) {
      tile.write(c, c_stride, [](int, const float* old, Floats sum) { return load(old) + sum; });
    } else {
      const float* factors = product.c_factors + row;
      tile.write(c, c_stride,
                 [=](int i, const float* old, Floats sum) { return load(old) * factors[i] + sum; });
    }
  }
}

// Calls the multiply_tiles for a size that is known only at run time.
template <int kRows, int kVectors = widest_panel(kRows), class... Arguments>
JAXATTN_INLINE void multiply_tiles_of_size(int rows, int vectors, Arguments&&... arguments) {
  if constexpr (kRows > 1 && kVectors == widest_panel(kRows)) {
    if (rows < kRows) return multiply_tiles_of_size<kRows - 1>(rows, vectors, arguments...);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors)
      return multiply_tiles_of_size<kRows, kVectors - 1>(rows, vectors, arguments...);
  }
  multiply_tiles<kRows, kVectors>(arguments...);
}

// Returns the size of the next part when `left` items are cut into parts of at most `largest`. The
// last two parts are balanced, because a small register tile is limited by its loads: five vectors
// become 3 + 2, and eight rows 4 + 4.
JAXATTN_INLINE int next_part(int left, int largest) {
  return left <= largest ? left : left < 2 * largest ? (left + 1) / 2 : largest;
}

template <int kMaxRows>
JAXATTN_INLINE void multiply_panel(const Product& product, int column, int vectors,
                                   Prefetcher& prefetcher) {
  for (int row = product.rows.begin; row < product.rows.end;) {
    const int left = product.rows.end - row, rows = next_part(left, kMaxRows);
    // One call does all the full-height tiles, except one that next_part() would balance with the
    // remainder.
    const int tile_count = greater(1, left / kMaxRows - (left % kMaxRows != 0));
    multiply_tiles_of_size<kMaxRows>(rows, vectors, product, row, column, tile_count, prefetcher);
    row += tile_count * rows;
  }
}

// The depth must not be empty.
inline void multiply(const Product& product, Prefetcher& prefetcher) {
  constexpr int kMaxVectors = widest_panel(kRegisterTileRows);
  const Range panels = product.columns.tiles(kLanes);
  for (int panel = panels.begin, vectors; panel < panels.end; panel += vectors) {
    const int left = panels.end - panel;
    if (kMaxVectors == 2 && left == 3) {  // One panel of shorter tiles beats 2 + 1.
      vectors = 3;
      multiply_panel<4>(product, panel * kLanes, vectors, prefetcher);
    } else {
      vectors = next_part(left, kMaxVectors);
      multiply_panel<kRegisterTileRows>(product, panel * kLanes, vectors, prefetcher);
    }
  }
}

}  // namespace
}  // namespace jaxattn::cpu
