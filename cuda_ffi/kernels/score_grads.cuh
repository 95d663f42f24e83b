// The backward pass's shared memory, and the gradient of a tile of logits. Scores are transposed,
// keys by queries, so that they feed the key and value gradients straight from registers.
#pragma once

#include "cuda_ffi/kernels/accumulator.cuh"
#include "cuda_ffi/kernels/row_terms.cuh"
#include "cuda_ffi/kernels/shared_tile.cuh"
#include "cuda_ffi/kernels/tile_skipping.cuh"

namespace jaxattn {

// Warps divide the keys. Where a key's gradients would not fit one warp's registers, kDimSplits
// warps hold the same scores and each keeps a slice of the columns.
static_assert(kDepthSplits == 1 || kDepthSplits == kDimSplits);
constexpr int kKeyWarps = kThreads / 32 / kDimSplits;
constexpr int kWarpKeys = kKeyTile / kKeyWarps;

JAXATTN_INLINE int key_row_of(u32 warp) { return warp % kKeyWarps * kWarpKeys; }
JAXATTN_INLINE int dim_split_of(u32 warp) { return kDimSplits == 1 ? 0 : warp / kKeyWarps; }

using Scores = Accumulator<kWarpKeys, kQueryTile>;
using KeyLogits = Logits<Scores, RowsAre::kKeys>;
using Operands = ScoreOperands<RowsAre::kKeys>;
using QueryTileScanner = TileScanner<RowsAre::kKeys>;

using KeyGradSlice = ColumnSlice<kPaddedHeadDim, kDimSplits>;
using ValueGradSlice = ColumnSlice<kPaddedValueDim, kDimSplits>;
using KeyGrad = Accumulator<kWarpKeys, KeyGradSlice::kWidth>;
using ValueGrad = Accumulator<kWarpKeys, ValueGradSlice::kWidth>;

enum class KeyPart { kKeys, kValues, kBoth };

// A tile of keys and one of values in shared memory. With kReloadsKeys there is room for only one
// of the two, and they are loaded alternately for each tile of queries. That is the last resort,
// for the widest heads in Turing's 64 KB.
struct KeyTiles {
  using Keys = SharedTile<kKeyTile, kPaddedHeadDim>;
  using Values = SharedTile<kKeyTile, kPaddedValueDim>;
  static constexpr int kValuesOffset = kReloadsKeys ? 0 : Keys::kBytes;
  static constexpr int kBytes = greater(Keys::kBytes, kValuesOffset + Values::kBytes);
  static_assert(!(kReloadsKeys && kRoundsToTf32));

  Keys keys = {0};
  Values values = {kValuesOffset};

  JAXATTN_INLINE void load(const Params& p, const Band& band, const Example& example, int key_head,
                           int first, KeyPart part = KeyPart::kBoth) const {
    RowStream key(p.key.matrix(example, key_head), first);
    RowStream value(p.value.matrix(example, key_head), first);
    const u32 padded = padded_rows(p, p.mask.matrix(example, key_head).data, first);
    if (part != KeyPart::kValues) keys.load<kHeadDim>(key, band.keys - first, padded);
    if (part != KeyPart::kKeys) values.load<kValueDim>(value, band.keys - first, padded);
  }

  JAXATTN_INLINE void round() const {
    keys.round();
    values.round();
  }
};

// A thread's read position in one head's queries, output gradient and row terms, starting at a
// given tile.
struct QuerySource {
  RowStream query, out_grad;
  char* row_terms;

  JAXATTN_INLINE QuerySource(const Params& p, const Example& example, int flat_example, int head,
                             int tile)
      : query(p.query.matrix(example, head), tile * kQueryTile),
        out_grad(p.out_grad.matrix(example, head), tile * kQueryTile),
        row_terms(row_terms_at(p, flat_example * p.heads + head, tile) +
                  16 * ptx::prevent_hoisting(ptx::thread_index())) {}

  JAXATTN_INLINE void skip(int tiles) {
    query.skip(tiles * kQueryTile);
    out_grad.skip(tiles * kQueryTile);
    row_terms += tiles * kRowTermsBytes;
  }
};

// One pipeline stage in shared memory: a tile of queries, with their output gradient, row terms and
// score operands.
struct QueryTiles {
  using Queries = SharedTile<kQueryTile, kPaddedHeadDim>;
  using OutGrads = SharedTile<kQueryTile, kPaddedValueDim>;
  static constexpr int kBytes =
      Queries::kBytes + OutGrads::kBytes + kRowTermsBytes + Operands::kBytes;
  static_assert(kRowTermsBytes <= 16 * kThreads);

  Queries queries;
  OutGrads out_grads;
  u32 row_terms;

  JAXATTN_INLINE explicit QueryTiles(int stage)
      : queries{static_cast<u32>(KeyTiles::kBytes + stage * kBytes)},
        out_grads{queries.base + Queries::kBytes},
        row_terms(out_grads.base + OutGrads::kBytes) {}

  JAXATTN_INLINE Operands operands(Masking masking = {}) const {
    return {row_terms + kRowTermsBytes, masking};
  }

  JAXATTN_INLINE void load(QuerySource& from, const Band& band, int tile) const {
    const int rows = band.queries - tile * kQueryTile;
    queries.load<kHeadDim>(from.query, rows);
    out_grads.load<kValueDim>(from.out_grad, rows);
    const int own = 16 * loading_thread();
    if (own < kRowTermsBytes) ptx::copy_async(row_terms + own, from.row_terms, true);
    from.row_terms = ptx::opaque(from.row_terms + kRowTermsBytes);
  }

  JAXATTN_INLINE void round() const {
    queries.round();
    out_grads.round();
  }

  // Calls visit(i, j, the row term of that score's query).
  template <class Visit>
  JAXATTN_INLINE void for_each(RowTerm term, Visit visit) const {
    const u32 own = row_terms + offset_of(term, Scores::column(0));
    JAXATTN_UNROLL
    for (int j = 0; j < Scores::kOwnColumns; j += 2) {
      const auto pair = ptx::load_shared<FloatPair>(own + 4 * Scores::column_step(j));
      JAXATTN_UNROLL
      for (int i = 0; i < Scores::kOwnRows; ++i) {
        visit(i, j, pair.low);
        visit(i, j + 1, pair.high);
      }
    }
  }

  // Every lane must call it.
  JAXATTN_INLINE bool has_shifts() const {
    bool found = false;
    JAXATTN_UNROLL
    for (int first = 0; first < kQueryTile; first += 64) {
      const int row = first + 2 * lane_index() % kQueryTile;
      const auto shifts = ptx::load_shared<FloatPair>(row_terms + offset_of(RowTerm::kShift, row));
      found |= (shifts.low != 0.0f) | (shifts.high != 0.0f);
    }
    return ptx::any_lane(found);
  }
};

constexpr int kScoreGradOffset = KeyTiles::kBytes + kStages * QueryTiles::kBytes;

// Turns dot products, after softcap and the score function, into attention weights.
JAXATTN_INLINE void compute_weights(Scores& scores, const KeyLogits& logits,
                                    const QueryTiles& query_tiles, int tile, Masking masking = {}) {
  logits.add_bias(scores, query_tiles.operands());
  float scale = 1.0f;
  const auto subtract_shifts = [&] {
    query_tiles.for_each(RowTerm::kShift, [&](int i, int j, float shift) {
      scores(i, j) = scores(i, j) * scale - shift;
    });
    scale = 1.0f;
  };
  if ((!kSplitFloat32 && query_tiles.has_shifts()) | logits.is_edge(tile)) {
    logits.finish_edge(scores, tile);
    subtract_shifts();
  } else {
    scale = logits.inner_scale();
    if constexpr (kSplitFloat32) subtract_shifts();
  }
  logits.hide_masked(scores, query_tiles.operands(masking));
  query_tiles.for_each(RowTerm::kOffset, [&](int i, int j, float offset) {
    scores(i, j) = kSplitFloat32 ? exponential(scores(i, j)) * offset
                                 : ptx::exp2(ptx::fma(scores(i, j), scale * kLog2E, offset));
  });
}

enum class GradientOf { kDotProduct, kLogit };

// Turns `grads` from the gradient of the weights into that of the scores, and applies dropout to
// `weights`. `slopes` is the derivative of softcap and the score function together, and
// `first_key` is the warp's own.
template <GradientOf kTarget>
JAXATTN_INLINE void compute_score_grads(const Params& p, const QueryTiles& query_tiles,
                                        u32 key_seed, int first_key, const Scores& slopes,
                                        Scores& weights, Scores& grads) {
  Scores dropout;
  query_tiles.for_each(RowTerm::kDropoutCode, [&](int i, int j, float code) {
    const u32 key_code = position_code<u32>(key_seed, first_key + Scores::row(i));
    const bool kept = is_kept(bit_cast<u32>(code), key_code, p.dropout_threshold);
    dropout(i, j) = !kHasDropout ? 1.0f : kept ? p.dropout_scale : 0.0f;
  });
  query_tiles.for_each(RowTerm::kDelta, [&](int i, int j, float delta) {
    grads(i, j) = ptx::fma(grads(i, j), dropout(i, j), -delta) * weights(i, j);
    if constexpr (kTarget == GradientOf::kDotProduct && kHasScoreSlope)
      grads(i, j) = times_slope(grads(i, j), slopes(i, j));
    else if constexpr (kTarget == GradientOf::kDotProduct && kHasSoftcap)
      grads(i, j) *= slopes(i, j);
    weights(i, j) *= dropout(i, j);
  });
}

}  // namespace jaxattn
