// The first kernel of the backward pass: what every key tile needs to know about each query.
#pragma once

#include "cuda_ffi/kernels/logits.cuh"

namespace jaxattn {

// One 16-byte copy. All zeros is a row that takes no part.
struct alignas(16) RowTerms {
  float shift, inverse_sum;
  float delta;  // out . out_grad
  u32 dropout_code;
};

// `pair` counts (example, head) pairs.
JAXATTN_INLINE char* row_terms_at(const Params& p, int pair, int query) {
  return p.row_terms.data + (i64{pair} * p.queries + query) * sizeof(RowTerms);
}

constexpr int kLanesPerRow = 8;

JAXATTN_KERNEL(attention_row_terms, kRowTermsTile* kLanesPerRow) {
  const int tiles = ceil_div(p.queries, kRowTermsTile), pair = ptx::block_index() / tiles;
  if (pair >= p.examples * p.heads) return;
  const Example example = p.example(pair / p.heads);
  const int head = pair % p.heads, lane = ptx::thread_index() % kLanesPerRow;
  const int query = ptx::block_index() % tiles * kRowTermsTile + ptx::thread_index() / kLanesPerRow;
  const bool live = query < band_of(p, example).queries;

  const char* out = p.out.matrix(example, head).row(query);
  const char* out_grad = p.out_grad.matrix(example, head).row(query);
  float delta = 0.0f;
  JAXATTN_UNROLL
  for (int first = 0; first < kValueDim; first += kLanesPerRow * kChunkElements) {
    const int column = first + lane * kChunkElements, count = live ? kValueDim - column : 0;
    const Chunk a = load_chunk(out + column * kElementBytes, count);
    const Chunk b = load_chunk(out_grad + column * kElementBytes, count);
    JAXATTN_UNROLL
    for (int i = 0; i < kChunkElements; ++i)
      delta = ptx::fma(element_of(a, i), element_of(b, i), delta);
  }
  delta = sum_over_lanes<kLanesPerRow>(delta);
  if (lane != 0 || query >= p.queries) return;

  RowTerms terms = {};
  if (live) {
    const Matrix stats = p.stats.matrix(example, head);
    terms = {softmax_shift(ptx::load_global<float>(stats.at(query, 0))),
             inverse_sum(ptx::load_global<float>(stats.at(query, 1))), delta,
             position_code<u32>(dropout_seed(p, example, head, 0), query)};
  }
  ptx::store_global(row_terms_at(p, pair, query), terms);
  if (p.sink_grad) {
    const float sink = ptx::load_global<float>(p.sinks.matrix(example, head).data);
    const float weight = live ? exponential(sink - terms.shift) * terms.inverse_sum : 0.0f;
    ptx::store_global(p.sink_grad.matrix(example, head).row(query), -weight * delta);
  }
}

}  // namespace jaxattn
