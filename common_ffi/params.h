// The parameter block that every kernel receives, and the arithmetic that finds data through it.
#pragma once

#include "common_ffi/base.h"

namespace jaxattn {

constexpr int kMaxBatchRank = 6;
constexpr int kMaxHeadDim = 512;

// A term is an operand of a score or mask function. jaxattn/_score_functions has the same numbers.
constexpr int kMaxTerms = 16, kMaxTermGrads = 6;
enum class TermKind : u8 { kHead, kQuery, kKey, kDiagonal, kDense };

// What a mask function does to a square of this many queries and keys.
constexpr int kMaskBlock = 128;
enum BlockState : int { kHiddenBlock, kPartialBlock, kVisibleBlock };

namespace cpu {
struct Programs;
}

enum class Dtype : int { kFloat32, kBfloat16, kFloat16, kBool, kInt32 };

JAXATTN_INLINE constexpr int byte_width(Dtype dtype) {
  return dtype == Dtype::kBool ? 1 : dtype == Dtype::kBfloat16 || dtype == Dtype::kFloat16 ? 2 : 4;
}

// A position along each batch axis.
struct Example {
  int index[kMaxBatchRank];
};

// One head of one example of an operand.
struct Matrix {
  char* data;
  i64 row_stride, column_stride;

  JAXATTN_INLINE char* row(int i) const { return data + i * row_stride; }
  JAXATTN_INLINE char* at(int i, int j) const { return row(i) + j * column_stride; }
};

// An operand as [batch..., heads, rows, columns]. Strides are in bytes, and 0 on a broadcast axis.
// An operand that the call does not have is all zeros.
struct Tensor {
  char* data;
  i64 batch_stride[kMaxBatchRank];
  i64 head_stride, row_stride, column_stride;

  JAXATTN_INLINE explicit operator bool() const { return data != nullptr; }

  JAXATTN_INLINE Matrix matrix(const Example& example, int head = 0) const {
    i64 offset = head * head_stride;
    for (int axis = 0; axis < kMaxBatchRank; ++axis) {
      offset += example.index[axis] * batch_stride[axis];
    }
    return {data + offset, row_stride, column_stride};
  }
};

// Exported programs hold compiled CUDA kernels that read this block, so fields are only ever added
// at its end.
struct Params {
  int batch_shape[kMaxBatchRank];  // Padded with ones.
  int examples, queries, keys, heads, key_heads, head_dim, value_dim;
  Dtype dtype, bias_dtype;
  // The backward pass deals key tiles out to this many parts. Each has a query gradient of its own,
  // and these are added in order.
  int key_parts;

  i64 window_left, window_right;  // Causality is a right window of 0.
  float scale;
  float softcap;  // 0 for none.
  float dropout_scale;
  u32 dropout_threshold;

  Tensor query, key, value, bias, mask;
  Tensor query_lengths, key_lengths, query_offset, query_segments, key_segments;
  Tensor seeds;  // Two words of dropout seed per head.
  Tensor sinks;
  Tensor out;
  Tensor stats;  // Per query: a base near the largest logit, and the sum of exp(logit - base).
  Tensor out_grad, query_grad, key_grad, value_grad, bias_grad;
  Tensor sink_grad;                    // Per query; the caller sums it.
  Tensor row_terms, query_grad_parts;  // Scratch.
  // On a GPU, this many blocks divide a group's query heads. If they are several, each has key and
  // value gradients of its own in this scratch.
  Tensor key_grad_parts;
  int head_parts;
  // On a GPU, a long backward pass takes this many launches, and this is the number of the present
  // one.
  int rounds, round;

  Tensor lse_grad;
  Tensor blocks;  // Of BlockState.
  // Whatever its kind, a term's or its gradient's element for a score is at(query, key).
  Tensor terms[kMaxTerms], term_grads[kMaxTermGrads];
  Dtype term_dtypes[kMaxTerms];
  TermKind term_kinds[kMaxTerms];
  Tensor term_grad_parts;  // Scratch, for partial sums.
  int term_grad_splits;
  const cpu::Programs* programs;  // The CUDA kernels have theirs compiled in.

  JAXATTN_INLINE int group_size() const { return heads / key_heads; }

  JAXATTN_INLINE Example example(int flat) const {
    Example result = {};
    for (int axis = kMaxBatchRank - 1; axis > 0; --axis) {
      if (batch_shape[axis] > 1) {
        result.index[axis] = flat % batch_shape[axis];
        flat /= batch_shape[axis];
      }
    }
    result.index[0] = flat;
    return result;
  }
};

static_assert(sizeof(Params) <= 4096, "older GPUs take no larger kernel parameter");

}  // namespace jaxattn
