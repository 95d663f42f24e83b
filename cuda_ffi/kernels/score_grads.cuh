// The backward pass's shared memory, and the gradient of a tile of logits. Scores are transposed,
// keys by queries, so that they feed the key and value gradients straight from registers.
#pragma once

#include "cuda_ffi/kernels/products.cuh"
#include "cuda_ffi/kernels/row_terms.cuh"

namespace jaxattn {

// Warps divide the keys. Where a key's gradients would not fit one warp's registers, kDimSplits
// warps compute the same scores and each keeps a slice of the columns.
constexpr int kKeyWarps = kThreads / 32 / kDimSplits;
constexpr int kWarpKeys = kKeyTile / kKeyWarps;

JAXATTN_INLINE int key_row_of(u32 warp) { return warp % kKeyWarps * kWarpKeys; }
JAXATTN_INLINE int dim_split_of(u32 warp) { return kDimSplits == 1 ? 0 : warp / kKeyWarps; }

using Scores = Accumulator<kWarpKeys, kQueryTile>;

struct KeyTiles {
  using Keys = SharedTile<kKeyTile, kPaddedHeadDim>;
  using Values = SharedTile<kKeyTile, kPaddedValueDim>;
  static constexpr int kBytes = Keys::kBytes + Values::kBytes;

  Keys keys = {0};
  Values values = {Keys::kBytes};

  JAXATTN_INLINE void load(const Params& p, const Band& band, const Example& example, int key_head,
                           int first) const {
    keys.load<kThreads, kHeadDim>(p.key.matrix(example, key_head), first, band.keys);
    values.load<kThreads, kValueDim>(p.value.matrix(example, key_head), first, band.keys);
  }
};

// One head's operands on the queries' side.
struct QuerySource {
  Matrix query, out_grad;
  const char* row_terms;

  JAXATTN_INLINE QuerySource(const Params& p, const Example& example, int flat_example, int head)
      : query(p.query.matrix(example, head)),
        out_grad(p.out_grad.matrix(example, head)),
        row_terms(row_terms_at(p, flat_example * p.heads + head, 0)) {}
};

struct QueryTiles {
  using Queries = SharedTile<kQueryTile, kPaddedHeadDim>;
  using OutGrads = SharedTile<kQueryTile, kPaddedValueDim>;
  static constexpr int kBytes = Queries::kBytes + OutGrads::kBytes + kQueryTile * sizeof(RowTerms);
  static_assert(kQueryTile <= kThreads);

  Queries queries;
  OutGrads out_grads;
  u32 row_terms;

  JAXATTN_INLINE explicit QueryTiles(int stage)
      : queries{static_cast<u32>(KeyTiles::kBytes + stage * kBytes)},
        out_grads{queries.base + Queries::kBytes},
        row_terms(out_grads.base + OutGrads::kBytes) {}

  JAXATTN_INLINE void load(const QuerySource& from, const Band& band, int first) const {
    queries.load<kThreads, kHeadDim>(from.query, first, band.queries);
    out_grads.load<kThreads, kValueDim>(from.out_grad, first, band.queries);
    const int row = ptx::thread_index();
    if (row < kQueryTile) {
      ptx::copy_async(row_terms + row * sizeof(RowTerms),
                      from.row_terms + (first + row) * sizeof(RowTerms),
                      first + row < band.queries);
    }
  }
};

enum class GradientOf { kDotProduct, kBias };

// Recomputes this warp's attention weights, after dropout, and finds the gradient of its scores.
template <GradientOf kTarget>
JAXATTN_INLINE void differentiate_scores(const Params& p, int warp, const Logits& logits,
                                         u32 key_seed, const KeyTiles& key_tiles,
                                         const QueryTiles& query_tiles, int first_key,
                                         int first_query, Scores& weights, Scores& grads) {
  add_dot_products<true>(weights, key_tiles.keys, key_row_of(warp), query_tiles.queries);
  add_dot_products(grads, key_tiles.values, key_row_of(warp), query_tiles.out_grads);
  first_key += key_row_of(warp);
  const u32 own_terms = query_tiles.row_terms + Scores::column(0) * sizeof(RowTerms);
  logits.for_tile(
      {first_query, first_query + kQueryTile}, {first_key, first_key + kWarpKeys},
      [&](auto on_edge) {
        JAXATTN_UNROLL
        for (int j = 0; j < Scores::kOwnColumns; ++j) {
          const auto terms =
              ptx::load_shared<RowTerms>(own_terms + (j / 2 * 8 + j % 2) * sizeof(RowTerms));
          JAXATTN_UNROLL
          for (int i = 0; i < Scores::kOwnRows; ++i) {
            const int key = first_key + Scores::row(i);
            const auto logit =
                logits.at(on_edge, first_query + Scores::column(j), key, weights(i, j));
            const float weight = exponential(logit.value - terms.shift) * terms.inverse_sum;
            float dropout = 1.0f;
            if constexpr (kHasDropout) {
              const u32 key_code = position_code<u32>(key_seed, key);
              dropout = is_kept(terms.dropout_code, key_code, p.dropout_threshold) ? p.dropout_scale
                                                                                   : 0.0f;
            }
            weights(i, j) = weight * dropout;
            grads(i, j) = weight * (grads(i, j) * dropout - terms.delta);
            if constexpr (kHasSoftcap && kTarget == GradientOf::kDotProduct)
              grads(i, j) *= logit.slope;
          }
        }
      });
}

}  // namespace jaxattn
