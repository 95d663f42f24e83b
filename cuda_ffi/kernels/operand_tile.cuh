// A tile of a bias, a mask or segment ids in shared memory. These operands may have any strides.
#pragma once

#include "cuda_ffi/kernels/element.cuh"

namespace jaxattn {

// What the rows of a warp's scores stand for: queries in the forward pass, and keys in the
// backward.
enum class RowsAre { kQueries, kKeys };

JAXATTN_INLINE Matrix matrix_at(char* data, const Tensor& layout) {
  return {data, layout.row_stride, layout.column_stride};
}

// The first `rows` and `columns` of a matrix in global memory, with elements of kWidth bytes.
template <int kWidth>
struct Submatrix {
  static constexpr int kChunkColumns = 16 / kWidth;

  Matrix matrix;
  int rows, columns;  // `rows` is 1 if the matrix is broadcast over its rows.

  JAXATTN_INLINE Submatrix(Matrix whole, Range row_range, Range column_range)
      : matrix{whole.at(row_range.begin, column_range.begin), whole.row_stride,
               whole.column_stride},
        rows(whole.row_stride == 0 ? 1 : row_range.size()),
        columns(column_range.size()) {}

  // Whether each row is a whole number of aligned 16-byte vectors.
  JAXATTN_INLINE bool has_vectors() const {
    const i64 bits = bit_cast<i64>(matrix.data) | matrix.row_stride | u32(columns) * kWidth;
    return (matrix.column_stride == kWidth) & ((bits & 15) == 0);
  }

  JAXATTN_INLINE const char* vector_at(int row, int column) const {
    return matrix.row(row) + i64{column} * kWidth;
  }

  // Loads a chunk element by element. Indices past the end are clamped to the last row and column.
  JAXATTN_INLINE Chunk gather(int row, int column) const {
    const char* from = matrix.row(lesser(row, rows - 1));
    Chunk chunk = {};
    JAXATTN_UNROLL
    for (int i = 0; i < kChunkColumns; ++i) {
      const char* at = from + lesser(column + i, columns - 1) * matrix.column_stride;
      const u32 bits = kWidth == 1   ? ptx::load_global<u8>(at)
                       : kWidth == 2 ? ptx::load_global<u16>(at)
                                     : ptx::load_global<u32>(at);
      chunk.word[i * kWidth / 4] |= bits << (i * kWidth % 4 * 8);
    }
    return chunk;
  }
};

// Segment ids, as a matrix of one row.
JAXATTN_INLINE Submatrix<4> segment_ids(const char* first, const Tensor& layout, Range positions) {
  return {{const_cast<char*>(first), 0, layout.row_stride}, {0, 1}, positions};
}

// A tile of kRows queries by kColumns keys. Elements past the operand's end may hold anything,
// because the band hides their scores.
template <int kRows, int kColumns, int kWidth, RowsAre kScoreRows>
struct OperandTile {
  static constexpr bool kByQueries = kScoreRows == RowsAre::kQueries;
  static constexpr int kRowChunks = kColumns * kWidth / 16;
  // The padding keeps a warp's reads free of bank conflicts. With float32 rows, a quad reads two
  // chunks at once, and otherwise one.
  static constexpr int kPitchChunks = kWidth == 4 && kByQueries ? kRowChunks + 2 : kRowChunks | 1;
  static constexpr int kPitch = 16 * kPitchChunks;
  static constexpr int kBytes = kRows == 1 ? 16 * kRowChunks : kRows * kPitch;

  u32 base;

  // Starts to load the tile. Of an operand that is broadcast over the queries, one row is enough.
  JAXATTN_INLINE void load(const Submatrix<kWidth>& from) const {
    static_assert(kThreads % kRowChunks == 0);
    constexpr int kRowStep = kThreads / kRowChunks;
    const u32 thread = ptx::prevent_hoisting(ptx::thread_index());
    const int row = row_of(thread / kRowChunks), column = thread % kRowChunks * (16 / kWidth);
    const u32 own = base + row * kPitch + column * kWidth;
    const bool one_row = kRows == 1 || from.matrix.row_stride == 0;
    if (!from.has_vectors()) {
      // Each iteration has up to 32 loads in flight.
      constexpr int kBatch = clamp(kRows / kRowStep, 1, kWidth == 1 ? 2 : 4);
      const int end = (one_row ? 1 : kRows) - row;
      JAXATTN_NO_UNROLL
      for (int step = 0; step < end; step += kBatch * kRowStep) {
        Chunk chunks[kBatch];
        JAXATTN_UNROLL
        for (int n = 0; n < kBatch; ++n) chunks[n] = from.gather(row + step + n * kRowStep, column);
        JAXATTN_UNROLL
        for (int n = 0; n < kBatch; ++n)
          ptx::store_shared(own + (step + n * kRowStep) * kPitch, chunks[n]);
      }
    } else if (one_row) {
      if (row == 0) ptx::copy_async(own, from.vector_at(0, column), column < from.columns);
    } else {
      const int own_rows = column < from.columns ? from.rows - row : 0;
      const char* source = from.vector_at(row, column);
      JAXATTN_UNROLL
      for (int step = 0; step < kRows; step += kRowStep) {
        if (kRowStep > kRows && row >= kRows) break;
        ptx::copy_async(own + step * kPitch, source, step < own_rows);
        source += kRowStep * from.matrix.row_stride;
      }
    }
  }

  // Calls visit(i, j, the element's bits) for each of a thread's scores. The warp's rows start at
  // `first_row` of the tile's queries or keys.
  template <class Scores, class Visit>
  JAXATTN_INLINE void for_each(const Tensor& operand, int first_row, Visit visit) const {
    const u32 pitch = operand.row_stride == 0 ? 0 : kPitch;
    const u32 lane = ptx::prevent_hoisting(ptx::thread_index()) % 32;
    const auto offset = [&](u32 row, u32 column) {
      return kByQueries ? row * pitch + column * kWidth : column * pitch + row * kWidth;
    };
    if constexpr (kWidth == 2) {
      // ldmatrix gives each lane the elements of its own scores.
      const u32 own = base + offset(first_row + lane / 8 % 2 * 8, lane / 16 * 8) + lane % 8 * pitch;
      JAXATTN_UNROLL
      for (int j = 0; j < Scores::kOwnColumns; j += 4) {
        JAXATTN_UNROLL
        for (int i = 0; i < Scores::kOwnRows; i += 2) {
          u32 pairs[4];
          if constexpr (kByQueries)
            ptx::load_matrices(pairs, own + offset(8 * i, 4 * j));
          else
            ptx::load_matrices_transposed(pairs, own + offset(8 * i, 4 * j));
          JAXATTN_UNROLL
          for (int n = 0; n < 8; ++n)
            visit(i + n / 2 % 2, j + n / 4 * 2 + n % 2, pairs[n / 2] >> n % 2 * 16);
        }
      }
    } else {
      const u32 own = base + offset(first_row + lane / 4, lane % 4 * 2);
      Scores::for_each([&](int i, int j) {
        const u32 at = own + offset(8 * i, Scores::column_step(j));
        if constexpr (!kByQueries) {
          visit(i, j, kWidth == 1 ? ptx::load_shared<u8>(at) : ptx::load_shared<u32>(at));
        } else if (j % 2 == 0 && kWidth == 1) {
          const u32 pair = ptx::load_shared<u16>(at);
          visit(i, j, pair & 0xffu);
          visit(i, j + 1, pair >> 8);
        } else if (j % 2 == 0) {
          const auto pair = ptx::load_shared<WordPair>(at);
          visit(i, j, pair.low);
          visit(i, j + 1, pair.high);
        }
      });
    }
  }

 private:
  // Eight lanes store at once. If they span several rows, this spaces the rows so that their chunks
  // fall into different banks.
  static JAXATTN_INLINE u32 row_of(u32 turn) {
    constexpr u32 kSpanned = greater(8 / kRowChunks, 1);
    constexpr u32 kGap = kSpanned == 1 ? 1 : kPitchChunks % 2 ? kRowChunks : kRowChunks / 2;
    return turn / (kSpanned * kGap) * (kSpanned * kGap) + turn % kSpanned * kGap +
           turn / kSpanned % kGap;
  }
};

}  // namespace jaxattn
