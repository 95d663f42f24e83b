// The operands that have a value for each score: a bias, a mask, segment ids, and the terms of a
// score or mask function.
#pragma once

#include "cuda_ffi/kernels/operand_tile.cuh"
#include "cuda_ffi/kernels/term_tiles.cuh"

namespace jaxattn {

// Where one head's operands start in global memory. Their strides stay in the parameter block.
struct OperandSource {
  char *bias, *mask, *query_segments, *key_segments, *blocks;
  TermSource terms;

  JAXATTN_INLINE OperandSource(const Params& p, const Example& example, int head)
      : bias(p.bias.matrix(example, head).data),
        mask(p.mask.matrix(example, head).data),
        query_segments(p.query_segments.matrix(example).data),
        key_segments(p.key_segments.matrix(example).data),
        blocks(p.blocks.matrix(example, head).data),
        terms(p, example, head) {}
};

// Which kinds of masking may hide scores in a tile. The other kinds are neither loaded nor applied.
struct Masking {
  bool by_operands = false;  // The mask or the segment ids.
  bool by_function = false;
};

// These operands in shared memory, for one tile of queries and one of keys.
template <RowsAre kRows>
class ScoreOperands {
  using Bias = OperandTile<kQueryTile, kKeyTile, byte_width(kBiasDtype), kRows>;
  using Mask = OperandTile<kQueryTile, kKeyTile, 1, kRows>;
  using QueryIds = OperandTile<1, kQueryTile, 4, kRows>;
  using KeyIds = OperandTile<1, kKeyTile, 4, kRows>;
  static constexpr int kMaskOffset = kHasBias * Bias::kBytes;
  static constexpr int kQueryIdsOffset = kMaskOffset + kHasMask * Mask::kBytes;
  static constexpr int kKeyIdsOffset = kQueryIdsOffset + kHasSegments * QueryIds::kBytes;
  static constexpr int kTermsOffset = kKeyIdsOffset + kHasSegments * KeyIds::kBytes;

 public:
  static constexpr int kBytes = kTermsOffset + TermTiles<kRows>::kBytes;

  JAXATTN_INLINE ScoreOperands(u32 base, Masking masking) : base_(base), masking_(masking) {}

  JAXATTN_INLINE TermTiles<kRows> terms() const { return {base_ + kTermsOffset}; }

  JAXATTN_INLINE void load(const Params& p, const OperandSource& from, int first_query,
                           int first_key) const {
    const Range queries = {first_query, lesser(first_query + kQueryTile, p.queries)};
    const Range keys = {first_key, lesser(first_key + kKeyTile, p.keys)};
    if constexpr (kHasBias) Bias{base_}.load({matrix_at(from.bias, p.bias), queries, keys});
    terms().load(p, from.terms, first_query, first_key, masking_.by_function);
    if (!masking_.by_operands) return;
    if constexpr (kHasMask)
      Mask{base_ + kMaskOffset}.load({matrix_at(from.mask, p.mask), queries, keys});
    if constexpr (kHasSegments) {
      QueryIds{base_ + kQueryIdsOffset}.load(
          segment_ids(from.query_segments, p.query_segments, queries));
      KeyIds{base_ + kKeyIdsOffset}.load(segment_ids(from.key_segments, p.key_segments, keys));
    }
  }

  // scores = scores * scale + bias. The warp's rows start at `first_row` of the tile.
  template <class Scores>
  JAXATTN_INLINE void add_bias(const Params& p, Scores& scores, int first_row, float scale) const {
    if constexpr (kHasBias) {
      Bias{base_}.template for_each<Scores>(p.bias, first_row, [&](int i, int j, u32 bits) {
        scores(i, j) = ptx::fma(scores(i, j), scale, to_float<kBiasDtype>(bits));
      });
    }
  }

  // Sets the scores that the mask function, the mask or the segment ids hide to minus infinity.
  template <class Scores>
  JAXATTN_INLINE void hide(const Params& p, Scores& scores, int first_row) const {
    const auto keep_if = [&](int i, int j, bool visible) {
      scores(i, j) = visible ? scores(i, j) : negative_infinity();
    };
    if (kHasMaskFunction && masking_.by_function) {
      terms().template for_each<Scores>(p, first_row, [&](int i, int j, const TermReader& own) {
        keep_if(i, j, mask_function(own));
      });
    }
    if (!masking_.by_operands) return;
    if constexpr (kHasMask) {
      Mask{base_ + kMaskOffset}.template for_each<Scores>(
          p.mask, first_row, [&](int i, int j, u32 byte) { keep_if(i, j, byte != 0); });
    }
    if constexpr (kHasSegments) {
      constexpr bool kByQueries = kRows == RowsAre::kQueries;
      const u32 row_ids = base_ + (kByQueries ? kQueryIdsOffset : kKeyIdsOffset);
      const u32 column_ids = base_ + (kByQueries ? kKeyIdsOffset : kQueryIdsOffset);
      u32 own[Scores::kOwnRows];
      JAXATTN_UNROLL
      for (int i = 0; i < Scores::kOwnRows; ++i)
        own[i] = ptx::load_shared<u32>(row_ids + 4 * (first_row + Scores::row(i)));
      JAXATTN_UNROLL
      for (int j = 0; j < Scores::kOwnColumns; j += 2) {
        const auto pair = ptx::load_shared<WordPair>(column_ids + 4 * Scores::column(j));
        JAXATTN_UNROLL
        for (int i = 0; i < Scores::kOwnRows; ++i) {
          keep_if(i, j, own[i] == pair.low);
          keep_if(i, j + 1, own[i] == pair.high);
        }
      }
    }
  }

 private:
  u32 base_;
  Masking masking_;
};

}  // namespace jaxattn
