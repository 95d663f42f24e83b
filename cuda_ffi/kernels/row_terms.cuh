// The first kernel of the backward pass, like FlashAttention's preprocessing kernel. It computes
// the row terms: four numbers for each query, which every key tile needs. They are unrelated to the
// terms of a score function.
#pragma once

#include "cuda_ffi/kernels/logits.cuh"

namespace jaxattn {

// A tile of queries has one array of kQueryTile words for each of these. A weight is exp2((logit -
// shift) * log2(e) + offset), where the shift is 0 if it was folded into the offset. Full float32
// stores 1 / sum in place of the offset, and multiplies by it.
enum class RowTerm { kShift, kOffset, kDelta, kDropoutCode };

constexpr int kRowTermsBytes = 4 * 4 * kQueryTile;

JAXATTN_INLINE int offset_of(RowTerm term, int row) {
  return 4 * (static_cast<int>(term) * kQueryTile + row);
}

// `pair` counts (example, head) pairs.
JAXATTN_INLINE char* row_terms_at(const Params& p, int pair, int tile) {
  return p.row_terms.data + (i64{pair} * ceil_div(p.queries, kQueryTile) + tile) * kRowTermsBytes;
}

constexpr int kLanesPerRow = 8;

JAXATTN_KERNEL(attention_row_terms, kQueryTile* kLanesPerRow) {
  const int tiles = ceil_div(p.queries, kQueryTile);
  const int pair = ptx::block_index() / tiles, tile = ptx::block_index() % tiles;
  if (pair >= p.examples * p.heads) return;
  const Example example = p.example(pair / p.heads);
  const int head = pair % p.heads, lane = ptx::thread_index() % kLanesPerRow;
  const int row = ptx::thread_index() / kLanesPerRow, query = tile * kQueryTile + row;
  const bool is_valid = query < band_of(p, example).queries;

  const char* out = p.out.matrix(example, head).row(query);
  const char* out_grad = p.out_grad.matrix(example, head).row(query);
  float delta = 0.0f;  // out . out_grad
  JAXATTN_UNROLL
  for (int first = 0; first < kValueDim; first += kLanesPerRow * kChunkElements) {
    const int column = first + lane * kChunkElements, count = is_valid ? kValueDim - column : 0;
    const Chunk a = load_chunk(out + column * kElementBytes, count);
    const Chunk b = load_chunk(out_grad + column * kElementBytes, count);
    JAXATTN_UNROLL
    for (int i = 0; i < kChunkElements; ++i)
      delta = ptx::fma(element_of(a, i), element_of(b, i), delta);
  }
  delta = sum_over_lanes<kLanesPerRow>(delta);
  if (lane != 0) return;
  if (p.lse_grad && is_valid)
    delta -= ptx::load_global<float>(p.lse_grad.matrix(example, head).row(query));

  const Matrix stats = p.stats.matrix(example, head);
  const float shift = is_valid ? softmax_shift(ptx::load_global<float>(stats.at(query, 0))) : 0.0f;
  const float sum = is_valid ? ptx::load_global<float>(stats.at(query, 1)) : 0.0f;
  const bool first = is_subtracted_first(shift);
  const float offset = (first ? 0.0f : shift * -kLog2E) - (sum == 0.0f ? 0.0f : ptx::log2(sum));
  char* terms = row_terms_at(p, pair, tile);
  ptx::store_global(terms + offset_of(RowTerm::kShift, row), first ? shift : 0.0f);
  ptx::store_global(terms + offset_of(RowTerm::kOffset, row),
                    kSplitFloat32 ? inverse_sum(sum) : offset);
  ptx::store_global(terms + offset_of(RowTerm::kDelta, row), delta);
  ptx::store_global(terms + offset_of(RowTerm::kDropoutCode, row),
                    position_code<u32>(dropout_seed(p, example, head, 0), query));
  if (p.sink_grad && query < p.queries) {
    const float sink = ptx::load_global<float>(p.sinks.matrix(example, head).data);
    const float weight = is_valid ? exponential(sink - shift) * inverse_sum(sum) : 0.0f;
    ptx::store_global(p.sink_grad.matrix(example, head).row(query), -weight * delta);
  }
}

}  // namespace jaxattn
