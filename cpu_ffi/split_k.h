// Split-K: with too few heads for the threads, the backward pass divides a head's key tiles among
// several tasks, round-robin. Each has a partial query gradient, and a second stage adds these in
// order.
#pragma once

#include "common_ffi/sharing.h"
#include "cpu_ffi/stage.h"
#include "cpu_ffi/term_grads.h"

namespace jaxattn::cpu {
namespace {

// One split's share of the query gradient, in float32 and before scaling.
inline Tensor partial_query_grad(const Params& p, int split) {
  Tensor tensor = {};
  tensor.column_stride = sizeof(float);
  tensor.row_stride = tensor.column_stride * p.head_dim;
  tensor.head_stride = tensor.row_stride * p.queries;
  i64 stride = tensor.head_stride * p.heads;
  for (int axis = kMaxBatchRank - 1; axis >= 0; stride *= p.batch_shape[axis--])
    tensor.batch_stride[axis] = stride;
  tensor.data = p.query_grad_parts.data + split * stride;
  return tensor;
}

inline int choose_key_splits(const Params& p, int threads) {
  // Every split packs all the queries and writes a gradient for them: half a key tile's work.
  const i64 groups = BiasGroups(p, p.key_heads).count();
  const int tiles = ceil_div(p.keys, kKeyTile);
  const auto cost = [&](int splits) {
    return ceil_div<i64>(groups * splits, threads) * (2 * ceil_div(tiles, splits) + 1);
  };
  int best = 1;
  for (int splits = 2; splits <= lesser(threads, tiles); ++splits) {
    if (cost(splits) * 10 < cost(best) * 9) best = splits;
  }
  return best;
}

inline void sum_splits(const Params& p, const Stage& stage, i64 begin, i64 end, float*) {
  const int chunks = ceil_div(p.queries, stage.chunk_rows);
  const i64 split_stride = partial_query_grad(p, 1).data - p.query_grad_parts.data;
  for (i64 task = begin; task < end; ++task) {
    const int pair = static_cast<int>(task / chunks), head = pair % p.heads;
    const Example example = p.example(pair / p.heads);
    const Range rows =
        tile_range(static_cast<int>(task % chunks), stage.chunk_rows) & Range{0, p.queries};
    if (rows.begin == 0) sum_term_grad_splits(p, example, head);
    const Matrix from = partial_query_grad(p, 0).matrix(example, head);
    const Matrix to = p.query_grad.matrix(example, head);
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int d = 0; d < p.head_dim; d += kLanes) {
        Floats sum = {};
        for (int split = 0; split < p.key_parts; ++split) {
          sum += load_elements(from.at(row, d) + split * split_stride, Dtype::kFloat32,
                               sizeof(float), p.head_dim - d);
        }
        store_elements(to.at(row, d), p.dtype, sum * p.scale, p.head_dim - d);
      }
    }
  }
}

inline Stage sum_splits_stage(const Params& p) {
  constexpr int kRows = 256;
  return {i64{p.examples} * p.heads * ceil_div(p.queries, kRows), 0, kRows, sum_splits};
}

}  // namespace
}  // namespace jaxattn::cpu
