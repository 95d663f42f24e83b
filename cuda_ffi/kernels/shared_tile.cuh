// A matrix in shared memory, and how it gets there.
#pragma once

#include "common_ffi/visibility.h"
#include "cuda_ffi/kernels/element.cuh"
#include "cuda_ffi/ptx/descriptor.h"

namespace jaxattn {

// Eight lanes load within one row: 128 adjacent bytes, in global and in shared memory.
constexpr int kRowsAtOnce = kThreads / 8, kColumnsAtOnce = 8 * kChunkElements;
// The kernels with the most register pressure recompute a thread's addresses for each tile.
constexpr bool kRecomputesAddresses =
    kHopper || kHasBias || kHasMask || kHasSegments || kHasScoreFunction || kHasMaskFunction;
JAXATTN_INLINE int loading_thread() {
  return kRecomputesAddresses ? ptx::prevent_hoisting(ptx::thread_index()) : ptx::thread_index();
}
JAXATTN_INLINE int loaded_row() { return loading_thread() >> 3; }
JAXATTN_INLINE int loaded_column() { return (loading_thread() & 7) * kChunkElements; }

// A thread's read position in a matrix that is loaded one tile after another.
struct RowStream {
  char* next;
  i64 row_stride;

  JAXATTN_INLINE RowStream(Matrix from, int first_row) : row_stride(from.row_stride) {
    const u32 thread = ptx::prevent_hoisting(ptx::thread_index());
    next = from.row(first_row + thread / 8) + thread % 8 * 16;
  }

  JAXATTN_INLINE void skip(int rows) { next += rows * row_stride; }
};

// Returns a bit for each row that this thread loads of the key tile at `first_key`. The bit is set
// if the mask marks that key as padding.
JAXATTN_INLINE u32 padded_rows(const Params& p, const char* mask, int first_key) {
  u32 bits = 0;
  if constexpr (kHasMask) {
    static_assert(kKeyTile <= 32 * kRowsAtOnce);
    if (!mask_marks_padding(p)) return 0;
    JAXATTN_UNROLL
    for (int step = 0; step * kRowsAtOnce < kKeyTile; ++step) {
      const int key = lesser(first_key + step * kRowsAtOnce + loaded_row(), p.keys - 1);
      bits |= u32{ptx::load_global<u8>(mask + key * p.mask.column_stride) == 0} << step;
    }
  }
  return bits;
}

template <int kRowCount, int kColumnCount>
struct SharedTile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  // wgmma needs a swizzled layout. The portable kernels instead pad rows to an odd number of
  // 16-byte chunks, so that any eight consecutive rows start in different banks. That works for
  // every head dim, and keeps offsets as immediate operands.
  static constexpr int kPitch = kColumns * kElementBytes + (kHopper ? 0 : 16);
  static constexpr int kBytes = kRows * kPitch;
  static_assert(kRows % 16 == 0 && kColumns % (kHopper ? 64 : 16) == 0);

  u32 base;

  // A lane's address plus a constant offset takes one register for all of a loop's accesses.
  static JAXATTN_INLINE int offset(int rows, int columns) {
    if constexpr (kHopper) return SwizzledLayout<kRows>::offset(rows, columns);
    return rows * kPitch + columns * kElementBytes;
  }
  JAXATTN_INLINE u32 at(int row, int column) const {
    return base + ptx::opaque(offset(row, column));
  }

  // Starts to load the next tile of a matrix with kDim columns. Rows past the first `rows`, and
  // those in `padded` (see padded_rows), are not read and become zeros. So a NaN in padding reaches
  // no product.
  template <int kDim>
  JAXATTN_INLINE void load(RowStream& from, int rows, u32 padded = 0) const {
    const int own_rows = rows - loaded_row();
    char* row = from.next;
    for_each_own_chunk([&](u32 target, int row_step, int column_step) {
      if (row_step > 0 && column_step == 0) row = ptx::opaque(row + kRowsAtOnce * from.row_stride);
      const char* source = row + column_step * kElementBytes;
      const int column = loaded_column() + column_step;
      const bool should_read = row_step < own_rows && !(padded >> row_step / kRowsAtOnce & 1) &&
                               (kDim == kColumns || column < kDim);
      if constexpr (kAligned) {
        ptx::copy_async(target, source, should_read);
      } else {
        ptx::store_shared(target, load_chunk(source, should_read ? kDim - column : 0));
      }
    });
    from.next = ptx::opaque(from.next + kRows * from.row_stride);
  }

  // Between the wait and the barrier, each thread rounds what it loaded. Otherwise every warp
  // would round the whole tile, each time that it reads it.
  JAXATTN_INLINE void round() const {
    if constexpr (kRoundsToTf32) {
      for_each_own_chunk([](u32 address, int, int) {
        auto chunk = ptx::load_shared<FloatQuad>(address);
        JAXATTN_UNROLL
        for (float& x : chunk.value) x = round_to_tf32(x);
        ptx::store_shared(address, chunk);
      });
    }
  }

 private:
  template <class Visit>
  JAXATTN_INLINE void for_each_own_chunk(Visit visit) const {
    const u32 own = at(loaded_row(), loaded_column());
    JAXATTN_UNROLL
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      if (row + kRowsAtOnce > kRows && row + loaded_row() >= kRows) break;
      JAXATTN_UNROLL
      for (int column = 0; column < kColumns; column += kColumnsAtOnce) {
        if (column + kColumnsAtOnce > kColumns && column + loaded_column() >= kColumns) break;
        visit(own + offset(row, column), row, column);
      }
    }
  }
};

}  // namespace jaxattn
