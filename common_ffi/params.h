// Params, which every kernel receives, and the strided views through which it addresses operands.
#pragma once

#include "common_ffi/base.h"

namespace jaxattn {

constexpr int kMaxBatchRank = 6;
constexpr int kMaxHeadDim = 512;

// A term is an array that a score or mask function reads. Its kind says what indexes it: the head,
// the query, the key, their distance (a diagonal), or both query and key (dense). Its slot is its
// index in Params::terms. jaxattn/_score_functions has the same limits.
constexpr int kMaxTerms = 16, kMaxTermGrads = 6;
enum class TermKind : u8 { kHead, kQuery, kKey, kDiagonal, kDense };

// As in FlexAttention's BlockMask, a mask function hides none, some or all of each square block of
// this many queries and keys.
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
// If the call lacks the operand, every field is zero.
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
  // The number of split-K splits, among which the backward pass divides the key tiles. Each has a
  // partial query gradient, and these are added in order.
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
  // On a GPU, `head_parts` blocks divide the query heads that share a key head. With several of
  // them, or with several rounds, partial key and value gradients are kept in this scratch.
  Tensor key_grad_parts;
  int head_parts;
  // On a GPU, the backward pass of a long sequence takes `rounds` launches, and `round` is the
  // index of the current one. See backward_kernel.cuh.
  int rounds, round;

  Tensor lse_grad;
  Tensor blocks;  // A BlockState for each block of the mask function.
  // For every kind of term, at(query, key) is the element for that score. The same holds for its
  // gradient.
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
