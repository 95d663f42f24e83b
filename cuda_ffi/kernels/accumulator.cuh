// A float32 matrix in the registers of one warp, in the accumulator layout of mma.sync.
#pragma once

#include "cuda_ffi/kernels/element.cuh"

namespace jaxattn {

// The columns of a wider matrix that one of kSlices warps computes. If the columns do not divide
// evenly, the last slices overlap earlier ones, and store only the columns from `first_owned` on.
template <int kTotal, int kSlices>
struct ColumnSlice {
  static constexpr int kWidth = (kTotal / 16 + kSlices - 1) / kSlices * 16;

  int first, first_owned;

  JAXATTN_INLINE explicit ColumnSlice(int slice)
      : first(kSlices == 1 ? 0 : lesser(slice * kWidth, kTotal - kWidth)),
        first_owned(kSlices == 1 ? 0 : slice * kWidth) {}
};

template <int kRowCount, int kColumnCount>
struct Accumulator {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  // A thread holds kOwnRows x kOwnColumns elements, and indexes them with constants.
  static constexpr int kOwnRows = kRows / 8, kOwnColumns = kColumns / 4;

  float block[kRows / 16][kColumns / 8][4];

  JAXATTN_INLINE float& operator()(int i, int j) { return block[i / 2][j / 2][i % 2 * 2 + j % 2]; }
  JAXATTN_INLINE float operator()(int i, int j) const {
    return block[i / 2][j / 2][i % 2 * 2 + j % 2];
  }

  static JAXATTN_INLINE int row(int i) { return 8 * i + quad_index(); }
  static JAXATTN_INLINE int column(int j) { return 2 * lane_in_quad() + column_step(j); }
  static JAXATTN_INLINE int column_step(int j) { return j / 2 * 8 + j % 2; }

  template <class Visit>
  static JAXATTN_INLINE void for_each(Visit visit) {
    JAXATTN_UNROLL
    for (int j = 0; j < kOwnColumns; ++j) {
      JAXATTN_UNROLL
      for (int i = 0; i < kOwnRows; ++i) visit(i, j);
    }
  }

  JAXATTN_INLINE void scale_row(int i, float factor) {
    JAXATTN_UNROLL
    for (int j = 0; j < kOwnColumns; ++j) (*this)(i, j) *= factor;
  }

  // Rounds to TF32, if the kernel uses it. Call this before the matrix is an operand of a product.
  JAXATTN_INLINE void round() {
    if constexpr (kRoundsToTf32)
      for_each([&](int i, int j) { (*this)(i, j) = round_to_tf32((*this)(i, j)); });
  }

  // Converts the 16 rows from `row`, and the 32 bytes of columns from `depth`, for a product.
  JAXATTN_INLINE void to_left_operand(int row, int depth, u32 (&to)[4]) const {
    JAXATTN_UNROLL
    for (int n = 0; n < 4; ++n) {
      const int i = row / 8 + n % 2, j = depth / 4;
      if constexpr (kIsFloat32)
        to[n] = bit_cast<u32>((*this)(i, j + n / 2));
      else
        to[n] = ptx::pack_pair<kDtype>((*this)(i, j + n / 2 * 2), (*this)(i, j + n / 2 * 2 + 1));
    }
  }

  // Writes factor times this matrix to `rows` of an operand with kDim columns. A quad's store
  // fills a whole 32-byte sector.
  template <int kDim, class Slice>
  JAXATTN_INLINE void store(Matrix to, Range rows, Slice slice, float factor) const {
    static_assert(Slice::kWidth == kColumns);
    const u32 lane = ptx::prevent_hoisting(ptx::thread_index()) % 32;
    JAXATTN_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      const int own_row = rows.begin + 8 * i + lane / 4;
      char* target = to.row(own_row) + slice.first * kElementBytes;
      JAXATTN_UNROLL
      for (int j = 0; j < kOwnColumns; j += 4) {
        const bool owned = own_row < rows.end && slice.first + 4 * j >= slice.first_owned;
        const FloatQuad own = {{(*this)(i, j) * factor, (*this)(i, j + 1) * factor,
                                (*this)(i, j + 2) * factor, (*this)(i, j + 3) * factor}};
        const int room = kDim % kDimMultiple == 0 ? 16 : kDim - slice.first - 4 * j;
        store_16_columns(target + 4 * j * kElementBytes, owned ? room : 0, lane % 4, own);
      }
    }
  }
};

}  // namespace jaxattn
