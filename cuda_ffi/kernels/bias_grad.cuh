// The bias gradient. A block owns a tile of it and loops over the examples, heads and queries that
// share the tile, so the sum has a fixed order and nothing the size of the scores is stored.
#pragma once

#include "cuda_ffi/kernels/logit_grads.cuh"

namespace jaxattn {

JAXATTN_INLINE void compute_bias_grad(const Params& p) {
  const BiasGroups groups(p, p.heads);
  const bool same_for_all_queries = p.bias_grad.row_stride == 0;
  const int key_tiles = ceil_div(p.keys, kKeyTile), query_tiles = ceil_div(p.queries, kQueryTile);
  const int row_tiles = same_for_all_queries ? 1 : query_tiles;
  const int row_tile = ptx::block_index() / key_tiles % row_tiles;
  const int group = ptx::block_index() / key_tiles / row_tiles;
  if (group >= groups.count()) return;
  const int key_tile = ptx::block_index() % key_tiles;
  const Range owned_tiles = {row_tile, same_for_all_queries ? query_tiles : row_tile + 1};

  Scores sum = {};
  for (int member = 0, members = groups.size(); member < members; ++member) {
    for_each_logit_grad(p, groups.pair(group, member), key_tile, owned_tiles,
                        [&](const LogitGrads& tile) {
                          Scores::for_each([&](int i, int j) { sum(i, j) += tile.grads(i, j); });
                        });
  }
  const Pair first = groups.pair(group, 0);
  store_score_grads(p, warp_index(), sum, p.bias_grad.matrix(first.example, first.head),
                    key_tile * kKeyTile, row_tile * kQueryTile);
}

JAXATTN_KERNEL(attention_bias_grad, kThreads) {
  if constexpr (kHasBias) {
    if (p.bias_grad) compute_bias_grad(p);
  }
}

}  // namespace jaxattn
