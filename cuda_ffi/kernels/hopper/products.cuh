// A warpgroup's matrix products with wgmma. Each start_ function only issues a product, as one
// commit group. Its registers and shared memory must not be touched until wait_for_products has
// waited for it.
#pragma once

#include "cuda_ffi/kernels/accumulator.cuh"
#include "cuda_ffi/kernels/shared_tile.cuh"

namespace jaxattn {

static_assert(kHopper && kAligned && !kIsFloat32 && !kHasBias && !kHasMask && !kHasSegments);

// A warpgroup's product has 64 rows, and each of its warps holds 16 of them.
JAXATTN_INLINE int warpgroup_row(u32 warp_row) { return warp_row / 64 * 64; }

// An accumulator, rounded to 16 bits to be a left operand.
template <int kColumns>
struct PackedRows {
  u32 step[kColumns / 16][4];

  JAXATTN_INLINE void pack(const Accumulator<16, kColumns>& from) {
    JAXATTN_UNROLL
    for (int n = 0; n < kColumns / 16; ++n) from.to_left_operand(0, 16 * n, step[n]);
  }

  template <class Tile>
  JAXATTN_INLINE void store(Tile to, int first_row) const {
    static_assert(Tile::kColumns == kColumns);
    const u32 lane = ptx::prevent_hoisting(ptx::thread_index()) % 32;
    const u32 own = to.at(first_row + lane % 16, lane / 16 * 8);
    // Within a panel, the swizzle turns a step along the row into an XOR.
    JAXATTN_UNROLL
    for (int n = 0; n < kColumns / 16; ++n)
      ptx::store_matrices((own ^ n % 4 * 32) + Tile::offset(0, n / 4 * 64), step[n]);
  }
};

// kWidth of a tile's rows (K-major) or columns (MN-major) from `first`, as an operand.
template <Major kMajor, int kWidth, class Tile>
struct TileOperand {
  Descriptor<kMajor> first_step;

  JAXATTN_INLINE TileOperand(Tile tile, int first)
      : first_step(Descriptor<kMajor>::template of<Tile::kRows, kWidth>(ptx::shared_address(
            tile.base + (kMajor == Major::kK ? Tile::offset(first, 0) : Tile::offset(0, first))))) {
  }

  JAXATTN_INLINE Descriptor<kMajor> operator[](int step) const {
    return first_step.template advanced<Tile::kRows>(step);
  }
};

template <int kDepth, class Sum, class Left, class Right>
JAXATTN_INLINE void start_steps(Sum& sum, const Left& left, const Right& right, bool accumulate) {
  static_assert(Sum::kRows == 16);
  JAXATTN_UNROLL
  for (int n = 0; n < kDepth / 16; ++n)
    ptx::wgmma<kDtype>(sum.block[0], left[n], right[n], accumulate || n > 0);
  ptx::wgmma_commit();
}

// sum[i][j] = left[warp_row + i] . right[j]
template <class Sum, class LeftTile, class RightTile>
JAXATTN_INLINE void start_dot_products(Sum& sum, LeftTile left, int warp_row, RightTile right) {
  static_assert(LeftTile::kColumns == RightTile::kColumns && RightTile::kRows == Sum::kColumns);
  const TileOperand<Major::kK, 64, LeftTile> a(left, warpgroup_row(warp_row));
  const TileOperand<Major::kK, Sum::kColumns, RightTile> b(right, 0);
  ptx::wgmma_fence(sum.block[0]);
  start_steps<LeftTile::kColumns>(sum, a, b, false);
}

// sum += weights * right
template <class Sum, class Tile>
JAXATTN_INLINE void start_weighted_rows(Sum& sum, PackedRows<Tile::kRows>& weights, Tile right) {
  static_assert(Sum::kColumns == Tile::kColumns);
  const TileOperand<Major::kMN, Sum::kColumns, Tile> b(right, 0);
  ptx::wgmma_fence(sum.block[0], weights.step);
  start_steps<Tile::kRows>(sum, weights.step, b, true);
}

// sum += transpose(left)[warp_row:] * right[:, first_column:]
template <class Sum, class LeftTile, class RightTile>
JAXATTN_INLINE void start_transposed_product(Sum& sum, LeftTile left, int warp_row, RightTile right,
                                             int first_column) {
  static_assert(LeftTile::kRows == RightTile::kRows);
  const TileOperand<Major::kMN, 64, LeftTile> a(left, warpgroup_row(warp_row));
  const TileOperand<Major::kMN, Sum::kColumns, RightTile> b(right, first_column);
  ptx::wgmma_fence(sum.block[0]);
  start_steps<LeftTile::kRows>(sum, a, b, true);
}

// Waits for all but the latest kPending products. `sums` are the results that this completes.
template <int kPending = 0, class... Sums>
JAXATTN_INLINE void wait_for_products(Sums&... sums) {
  ptx::wgmma_wait<kPending>(sums.block[0]...);
}

}  // namespace jaxattn
