// The code that the portable and the Hopper forward kernels share: a block's task, and all of a
// warp's work on its rows except the two matrix products.
#pragma once

#include "cuda_ffi/kernels/accumulator.cuh"
#include "cuda_ffi/kernels/online_softmax.cuh"
#include "cuda_ffi/kernels/shared_tile.cuh"

namespace jaxattn {

// Warps divide the queries and, for the widest heads, the columns: see depth_splits.cuh.
constexpr int kQueryWarps = kThreads / 32 / kDepthSplits;
constexpr int kWarpQueries = kQueryTile / kQueryWarps;

JAXATTN_INLINE int query_row_of(u32 warp) {
  return (kDepthSplits == 1 ? warp : warp % kQueryWarps) * kWarpQueries;
}
JAXATTN_INLINE int own_slice() { return kDepthSplits == 1 ? 0 : warp_index() / kQueryWarps; }

using Scores = Accumulator<kWarpQueries, kKeyTile>;
using OutputSlice = ColumnSlice<kPaddedValueDim, kDepthSplits>;
using Output = Accumulator<kWarpQueries, OutputSlice::kWidth>;
using QueryTile = SharedTile<kQueryTile, kPaddedHeadDim>;
using KeyTile = SharedTile<kKeyTile, kPaddedHeadDim>;
using ValueTile = SharedTile<kKeyTile, kPaddedValueDim>;
using Operands = ScoreOperands<RowsAre::kQueries>;

// What this block owns. It is recomputed after the main loop, which has no registers to spare.
struct ForwardTask {
  int pair, head;  // `pair` counts (example, head) pairs.
  Example example;
  Range queries;

  JAXATTN_INLINE explicit ForwardTask(const Params& p) {
    const u32 block = ptx::prevent_hoisting(ptx::block_index()),
              tiles = ceil_div(p.queries, kQueryTile);
    pair = block / tiles;
    head = pair % p.heads;
    example = p.example(pair / p.heads);
    // Causal attention's last tile is its longest, so that one starts first.
    queries = tile_range(tiles - 1 - block % tiles, kQueryTile);
  }
};

// The logits, online softmax and dropout for one warp's query rows.
class ForwardRows {
 public:
  JAXATTN_INLINE ForwardRows(const Params& p, const ForwardTask& task, const Band& band,
                             int first_query)
      : p_(p),
        first_query_(first_query),
        logits_(p, band, first_query),
        query_seed_(dropout_seed(p, task.example, task.head, 0)),
        key_seed_(dropout_seed(p, task.example, task.head, 1)),
        softmax_(p.sinks ? ptx::load_global<float>(p.sinks.matrix(task.example, task.head).data)
                         : negative_infinity()) {}

  // Turns a key tile's dot products into weights, after dropout. OnlineSoftmax explains `rescale`.
  template <class Rescale>
  JAXATTN_INLINE void compute_weights(Scores& scores, int tile, Rescale rescale,
                                      Operands operands = {0, {}}) {
    Scores slopes = logits_.cap(scores);
    logits_.apply_function(scores, slopes, operands);
    logits_.add_bias(scores, operands);
    float scale = 1.0f;
    if (logits_.is_edge(tile))
      logits_.finish_edge(scores, tile);
    else
      scale = logits_.inner_scale();
    logits_.hide_masked(scores, operands);
    softmax_.step(scores, scale, rescale);
    if constexpr (kHasDropout) {
      Scores::for_each([&](int i, int j) {
        const u32 query_code = position_code<u32>(query_seed_, first_query_ + Scores::row(i));
        const u32 key_code = position_code<u32>(key_seed_, tile * kKeyTile + Scores::column(j));
        if (!is_kept(query_code, key_code, p_.dropout_threshold)) scores(i, j) = 0.0f;
      });
    }
  }

  // Normalises `out`, and stores it and the softmax's statistics.
  JAXATTN_INLINE void store(Output& out, const Band& band) const {
    const Range rows = Range{first_query_, first_query_ + kWarpQueries} & Range{0, p_.queries};
    const ForwardTask task(p_);
    const int slice = own_slice();
    softmax_.finish(out, p_.stats.matrix(task.example, task.head),
                    {rows.begin, slice == 0 ? rows.end : 0}, band.queries);
    out.store<kValueDim>(p_.out.matrix(task.example, task.head), rows, OutputSlice(slice),
                         kHasDropout ? p_.dropout_scale : 1.0f);
  }

 private:
  const Params& p_;
  int first_query_;
  Logits<Scores, RowsAre::kQueries> logits_;
  u32 query_seed_, key_seed_;
  OnlineSoftmax<Scores> softmax_;
};

}  // namespace jaxattn
