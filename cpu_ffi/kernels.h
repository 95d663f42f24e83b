// The interface between the handler and the kernels. kernels.cc is compiled once per instruction
// set.
#pragma once

#include "common_ffi/params.h"

namespace jaxattn::cpu {

// One parallel loop of a pass. Its tasks are independent, and threads take consecutive ranges of
// them.
struct Stage {
  i64 tasks;
  i64 workspace_floats;
  int chunk_rows;  // How many query rows are worked on at once.
  // Runs the tasks from `begin` to `end`, in a 64-byte aligned workspace that is the thread's own.
  void (*run)(const Params& params, const Stage& stage, i64 begin, i64 end, float* workspace);
};

struct Kernels {
  Stage (*forward)(const Params& params, int threads);
  // The number of split-K parts (Params::key_parts) that keeps this many threads busy.
  int (*key_splits)(const Params& params, int threads);
  // With split-K, this fills Params::query_grad_parts, as [splits, examples, heads, T, dim].
  Stage (*backward)(const Params& params);
  Stage (*sum_splits)(const Params& params);
};

extern const Kernels kPortable, kAvx2, kAvx512, kNeon;

// Whether several scores add into one element of the bias gradient. If so, the handler zeroes it
// first. If not, the backward pass stores every element once.
JAXATTN_INLINE bool bias_grad_is_summed(const Params& p) {
  const Tensor& grad = p.bias_grad;
  bool summed = (p.heads > 1 && !grad.head_stride) || (p.queries > 1 && !grad.row_stride);
  for (int axis = 0; axis < kMaxBatchRank; ++axis)
    summed |= p.batch_shape[axis] > 1 && !grad.batch_stride[axis];
  return grad && summed;
}

// Whether the splits of split-K would add into the same elements of a term's gradient.
JAXATTN_INLINE bool is_shared_by_splits(const Params& p, int slot) {
  const TermKind kind = p.term_kinds[slot];
  return p.term_grads[slot] && (kind == TermKind::kQuery || kind == TermKind::kDiagonal);
}

// How many of the first `slots` terms have such a gradient. For each of them, each split but the
// first needs zeroed scratch of [examples, heads, T + S] floats.
JAXATTN_INLINE int shared_term_grads(const Params& p, int slots) {
  int count = 0;
  for (int slot = 0; slot < slots; ++slot) count += is_shared_by_splits(p, slot);
  return count;
}

}  // namespace jaxattn::cpu
