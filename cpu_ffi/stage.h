// Builds a Stage from a worker class, which allocates its buffers from an Arena and has a method
// run(begin, end).
#pragma once

#include "cpu_ffi/kernels.h"

namespace jaxattn::cpu {
namespace {

// A bump allocator over a workspace. With a null workspace, it only measures the size needed.
class Arena {
 public:
  explicit Arena(float* base = nullptr) : base_(base) {}

  template <class T = float>
  T* take(i64 count) {
    T* piece = base_ ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += round_up<i64>(count * sizeof(T), 64) / sizeof(float);
    return piece;
  }

  i64 used() const { return used_; }

 private:
  float* base_;
  i64 used_ = 0;
};

template <class Worker>
Stage stage_of(const Params& p, i64 tasks, int chunk_rows) {
  Arena measure;
  Worker(p, chunk_rows, measure);
  return {tasks, measure.used(), chunk_rows,
          [](const Params& params, const Stage& stage, i64 begin, i64 end, float* workspace) {
            Arena arena(workspace);
            Worker(params, stage.chunk_rows, arena).run(begin, end);
          }};
}

}  // namespace
}  // namespace jaxattn::cpu
