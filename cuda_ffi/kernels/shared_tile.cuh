// A matrix in shared memory, and how it gets there.
#pragma once

#include "cuda_ffi/kernels/element.cuh"

namespace jaxattn {

template <int kRowCount, int kColumnCount>
struct SharedTile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  // An odd number of 16-byte chunks, so that any eight consecutive rows start in different banks.
  // Unlike a swizzle, this serves every head dim and leaves all offsets immediate.
  static constexpr int kPitch = kColumns * kElementBytes + 16;
  static constexpr int kBytes = kRows * kPitch;
  static_assert(kRows % 16 == 0 && kColumns % 16 == 0);

  u32 base;

  // A lane's address plus a constant offset takes one register for all of a loop's accesses.
  static JAXATTN_INLINE int offset(int rows, int columns) {
    return rows * kPitch + columns * kElementBytes;
  }
  JAXATTN_INLINE u32 at(int row, int column) const { return base + offset(row, column); }

  // Starts to load kDim columns of the rows from `first_row` on. Rows from `end_row` on are not
  // read and become zeros, so that a NaN in padding reaches no product.
  template <int kThreads, int kDim>
  JAXATTN_INLINE void load(Matrix from, int first_row, int end_row) const {
    // Eight lanes stay within one row: 128 adjacent bytes, in global and in shared memory.
    constexpr int kRowsAtOnce = kThreads / 8;
    const int own_row = ptx::thread_index() / 8,
              own_column = ptx::thread_index() % 8 * kChunkElements;
    const char* own = from.row(first_row + own_row) + own_column * kElementBytes;
    const int own_rows = end_row - first_row - own_row;
    JAXATTN_UNROLL
    for (int first_column = 0; first_column < kColumns; first_column += 8 * kChunkElements) {
      const int column = first_column + own_column;
      if (first_column + 8 * kChunkElements > kColumns && column >= kColumns) break;
      JAXATTN_UNROLL
      for (int step = 0; step < kRows; step += kRowsAtOnce) {
        const int row = step + own_row;
        if (step + kRowsAtOnce > kRows && row >= kRows) break;
        const char* source = own + step * from.row_stride + first_column * kElementBytes;
        const u32 target = at(own_row, own_column) + offset(step, first_column);
        const bool real = step < own_rows && (kDim == kColumns || column < kDim);
        if constexpr (kAligned) {
          ptx::copy_async(target, source, real);
        } else {
          ptx::store_shared(target, load_chunk(source, real ? kDim - column : 0));
        }
      }
    }
  }
};

}  // namespace jaxattn
