// A warp's matrix products with mma.sync, for all three dtypes.
#pragma once

#include "cuda_ffi/kernels/accumulator.cuh"
#include "cuda_ffi/kernels/shared_tile.cuh"

namespace jaxattn {

// The depth (K) of one mma.sync instruction, which is 32 bytes of elements.
constexpr int kStepDepth = 2 * kChunkElements;

// Whether these accumulators leave too few registers for products to overlap the code before them.
template <class... Sums>
constexpr bool kFillsRegisters = (0 + ... + (Sums::kOwnRows * Sums::kOwnColumns)) > 160;

// The registers of 16 rows of a left operand, or 16 columns of a right one, for one step along K.
// With kSplitFloat32, each element is the sum of a high and a low TF32 number.
struct Fragment {
  u32 high[4], low[4];

  JAXATTN_INLINE void split() {
    if constexpr (kSplitFloat32) {
      JAXATTN_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float x = bit_cast<float>(high[i]);
        high[i] = (high[i] + 0x1000u) & 0xffffe000u;
        low[i] = bit_cast<u32>(x - bit_cast<float>(high[i]));
      }
    }
  }
};

// Adds left * (the given half of right). kSwapped makes B * A round as the transpose of A * B.
template <bool kSwapped>
JAXATTN_INLINE void add_product(float (&sum)[4], const Fragment& left, const Fragment& right,
                                int half) {
  const auto add = [half](float (&to)[4], const u32(&a)[4], const u32(&b)[4]) {
    ptx::mma<kDtype>(to, a, b[2 * half], b[2 * half + 1]);
  };
  if constexpr (kSplitFloat32) {
    // The tensor cores truncate their sums, a bias that would grow with the depth. So each step
    // starts from zero, and the running sum is rounded to nearest.
    float step[4] = {};
    add(step, kSwapped ? left.high : left.low, kSwapped ? right.low : right.high);
    add(step, kSwapped ? left.low : left.high, kSwapped ? right.high : right.low);
    add(step, left.high, right.high);
    JAXATTN_UNROLL
    for (int i = 0; i < 4; ++i) sum[i] += step[i];
  } else {
    add(sum, left.high, right.high);
  }
}

// sum += left * right. left(row, depth) and right(column, depth) give fragments.
template <int kDepth, bool kSwapped = false, class Sum, class Left, class Right>
JAXATTN_INLINE void multiply(Sum& sum, Left left, Right right) {
  JAXATTN_UNROLL
  for (int depth = 0; depth < kDepth; depth += kStepDepth) {
    // Given all the steps at once, the compiler starts so many products that their sums spill.
    if (!scheduling_barrier<kSplitFloat32>()) continue;
    Fragment rows[Sum::kRows / 16];
    JAXATTN_UNROLL
    for (int r = 0; r < Sum::kRows / 16; ++r) {
      rows[r] = left(16 * r, depth);
      rows[r].split();
    }
    JAXATTN_UNROLL
    for (int c = 0; c < Sum::kColumns / 16; ++c) {
      Fragment columns = right(16 * c, depth);
      columns.split();
      JAXATTN_UNROLL
      for (int r = 0; r < Sum::kRows / 16; ++r) {
        add_product<kSwapped>(sum.block[r][2 * c], rows[r], columns, 0);
        add_product<kSwapped>(sum.block[r][2 * c + 1], rows[r], columns, 1);
      }
    }
  }
}

// The two orders in which the four 8-row, 16-byte matrices of a square are loaded.
enum class Order { kDownThenAcross, kAcrossThenDown };

template <Order kOrder, bool kTransposed, class Tile>
JAXATTN_INLINE Fragment load_square(Tile tile, int row, int column) {
  const int first = lane_index() / 8 % 2, second = lane_index() / 16;
  const bool down_first = kOrder == Order::kDownThenAcross;
  const u32 address = tile.at(lane_index() % 8 + 8 * (down_first ? first : second),
                              kChunkElements * (down_first ? second : first)) +
                      Tile::offset(row, column);
  Fragment fragment = {};
  if constexpr (kTransposed)
    ptx::load_matrices_transposed(fragment.high, address);
  else
    ptx::load_matrices(fragment.high, address);
  return fragment;
}

// sum[i][j] += left[first_row + i] . right[j], over one of kDepthSplits slices of the columns.
template <bool kSwapped = false, class Sum, class LeftTile, class RightTile>
JAXATTN_INLINE void add_dot_products(Sum& sum, LeftTile left, int first_row, RightTile right,
                                     int slice) {
  static_assert(LeftTile::kColumns == RightTile::kColumns && RightTile::kRows == Sum::kColumns);
  constexpr int kDepth = LeftTile::kColumns / kDepthSplits;
  const int first = kDepthSplits == 1 ? 0 : slice * kDepth;
  multiply<kDepth, kSwapped>(
      sum,
      [&](int row, int depth) {
        return load_square<Order::kDownThenAcross, false>(left, first_row + row, first + depth);
      },
      [&](int row, int depth) {
        return load_square<Order::kAcrossThenDown, false>(right, row, first + depth);
      });
}

// A sum may run over its terms in any order. TF32 expects terms t and t + 4 in lane t of a quad,
// but an accumulator has 2t and 2t + 1 there; so in float32, both operands below use that order.

// sum += left * right[:, first_column:], where left(row, depth) gives fragments.
template <class Sum, class Left, class Tile>
JAXATTN_INLINE void add_times_tile(Sum& sum, Left left, Tile right, int first_column) {
  multiply<Tile::kRows>(sum, left, [&](int column, int depth) {
    if constexpr (kIsFloat32) {
      Fragment fragment = {};
      const u32 own =
          right.at(2 * lane_in_quad(), first_column + quad_index()) + Tile::offset(depth, column);
      JAXATTN_UNROLL
      for (int i = 0; i < 4; ++i) {
        fragment.high[i] = ptx::load_shared<u32>(own + Tile::offset(i % 2, i / 2 * 8));
      }
      return fragment;
    } else {
      return load_square<Order::kDownThenAcross, true>(right, depth, first_column + column);
    }
  });
}

// sum += weights * right[:, first_column:]
template <class Sum, class Weights, class Tile>
JAXATTN_INLINE void add_weighted_rows(Sum& sum, const Weights& weights, Tile right,
                                      int first_column = 0) {
  static_assert(Weights::kRows == Sum::kRows && Weights::kColumns == Tile::kRows);
  const auto left = [&](int row, int depth) {
    Fragment fragment = {};
    weights.to_left_operand(row, depth, fragment.high);
    return fragment;
  };
  add_times_tile(sum, left, right, first_column);
}

// Takes a [kRows][kColumns] matrix from the warps' accumulators, and gives its transpose as a left
// operand. ldmatrix can transpose only 16-bit elements, so float32 is transposed as it is stored.
template <int kRows, int kColumns>
struct Transposer {
  using Tile = SharedTile<kIsFloat32 ? kColumns : kRows, kIsFloat32 ? kRows : kColumns>;

  Tile tile;

  template <class Part>
  JAXATTN_INLINE void store(const Part& part, int first_row) const {
    static_assert(Part::kColumns == kColumns);
    Part::for_each([&](int i, int j) {
      if constexpr (kIsFloat32) {
        const u32 own =
            tile.at(Part::column(0), first_row + quad_index() / 2 + quad_index() % 2 * 4);
        ptx::store_shared(own + Tile::offset(Part::column_step(j), 8 * i), part(i, j));
      } else if (j % 2 == 0) {
        const u32 own = tile.at(first_row + Part::row(0), Part::column(0));
        ptx::store_shared(own + Tile::offset(8 * i, 4 * j),
                          ptx::pack_pair<kDtype>(part(i, j), part(i, j + 1)));
      }
    });
  }

  JAXATTN_INLINE Fragment fragment(int row, int depth) const {
    if constexpr (kIsFloat32)
      return load_square<Order::kDownThenAcross, false>(tile, row, depth);
    else
      return load_square<Order::kAcrossThenDown, true>(tile, depth, row);
  }
};

}  // namespace jaxattn
