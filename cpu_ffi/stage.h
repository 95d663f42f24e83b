// Makes a Stage of a class that takes its buffers from an Arena and has run(task).
#pragma once

#include "cpu_ffi/kernels.h"

namespace jaxattn::cpu {
namespace {

// Hands out consecutive pieces of a workspace. Without one, it only adds up their sizes.
class Arena {
 public:
  explicit Arena(float* base = nullptr) : base_(base) {}

  float* take(i64 floats) {
    float* piece = base_ ? base_ + used_ : nullptr;
    used_ += round_up<i64>(floats, 16);
    return piece;
  }

  i64 used() const { return used_; }

 private:
  float* base_;
  i64 used_ = 0;
};

template <class Task>
Stage stage_of(const Params& p, i64 tasks) {
  Arena measure;
  Task(p, measure);
  return {tasks, measure.used(), [](const Params& params, i64 task, float* workspace) {
            Arena arena(workspace);
            Task(params, arena).run(task);
          }};
}

}  // namespace
}  // namespace jaxattn::cpu
