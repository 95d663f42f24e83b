// What the handler sees of the kernels. kernels.cc is compiled once per instruction set.
#pragma once

#include "common_ffi/params.h"

namespace jaxattn::cpu {

// Independent tasks. Each gets a 64-byte aligned workspace that no running task shares.
struct Stage {
  i64 tasks;
  i64 workspace_floats;
  void (*run)(const Params& params, i64 task, float* workspace);
};

struct Kernels {
  Stage (*forward)(const Params& params);
  // The value for Params::key_parts that keeps this many threads busy.
  int (*key_parts)(const Params& params, int threads);
  // With several key parts, this fills Params::query_grad_parts: [parts, examples, heads, T, dim].
  Stage (*backward)(const Params& params);
  Stage (*sum_parts)(const Params& params);
};

extern const Kernels kPortable, kAvx2, kAvx512, kNeon;

}  // namespace jaxattn::cpu
