// Splits the backward pass along the keys when there are too few heads for the threads.
#pragma once

#include "common_ffi/sharing.h"
#include "cpu_ffi/logits.h"
#include "cpu_ffi/stage.h"

namespace jaxattn::cpu {
namespace {

// One key part's share of a head's query gradient, before scaling.
inline Matrix query_grad_part(const Params& p, int part, int flat_example, int head) {
  const i64 row_bytes = sizeof(float) * p.head_dim;
  const i64 matrix = (i64{part} * p.examples + flat_example) * p.heads + head;
  return {p.query_grad_parts.data + matrix * p.queries * row_bytes, row_bytes, sizeof(float)};
}

inline int choose_key_parts(const Params& p, int threads) {
  // Every part packs all the queries and writes a gradient for them: about a key tile's work.
  const i64 groups = BiasGroups(p, p.key_heads).count();
  const int tiles = ceil_div(p.keys, kKeyTile);
  const auto cost = [&](int parts) {
    return ceil_div<i64>(groups * parts, threads) * (ceil_div(tiles, parts) + 1);
  };
  int best = 1;
  for (int parts = 2; parts <= lesser(threads, tiles); ++parts) {
    if (cost(parts) * 10 < cost(best) * 9) best = parts;
  }
  return best;
}

constexpr int kRowsPerSum = 256;

inline void sum_parts(const Params& p, i64 task, float*) {
  const int chunks = ceil_div(p.queries, kRowsPerSum), pair = static_cast<int>(task / chunks);
  const int example = pair / p.heads, head = pair % p.heads;
  const Range rows = tile_range(static_cast<int>(task % chunks), kRowsPerSum) & Range{0, p.queries};
  const Matrix to = p.query_grad.matrix(p.example(example), head);
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int d = 0; d < p.head_dim; d += kLanes) {
      Floats sum = {};
      for (int part = 0; part < p.key_parts; ++part) {
        const char* from = query_grad_part(p, part, example, head).at(row, d);
        sum += load_elements(from, Dtype::kFloat32, sizeof(float), p.head_dim - d);
      }
      store_elements(to.at(row, d), p.dtype, sum * p.scale, p.head_dim - d);
    }
  }
}

inline Stage sum_parts_stage(const Params& p) {
  return {i64{p.examples} * p.heads * ceil_div(p.queries, kRowsPerSum), 0, sum_parts};
}

}  // namespace
}  // namespace jaxattn::cpu
