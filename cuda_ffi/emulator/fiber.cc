// The fortified longjmp refuses to jump between stacks.
#undef _FORTIFY_SOURCE
#ifdef __APPLE__
#define _XOPEN_SOURCE 700
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#endif

#include "cuda_ffi/emulator/fiber.h"

#include <ucontext.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

namespace jaxattn::emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;

thread_local Fiber* starting = nullptr;

}  // namespace

Fiber::Fiber(std::function<void()> body) : body_(std::move(body)), stack_(new char[kStackBytes]) {}

void Fiber::enter() {
  Fiber* self = starting;
  __sanitizer_finish_switch_fiber(nullptr, &self->outer_stack_, &self->outer_stack_bytes_);
  self->body_();
}

void Fiber::resume() {
  [[maybe_unused]] void* saved = nullptr;
  if (_setjmp(outside_)) {
    __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
    return;
  }
  __sanitizer_start_switch_fiber(&saved, stack_.get(), kStackBytes);
  if (started_) _longjmp(inside_, 1);
  started_ = true;
  starting = this;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack_.get();
  context.uc_stack.ss_size = kStackBytes;
  context.uc_link = nullptr;
  makecontext(&context, enter, 0);
  setcontext(&context);
}

void Fiber::pause() {
  [[maybe_unused]] void* saved = nullptr;
  if (_setjmp(inside_)) {
    __sanitizer_finish_switch_fiber(saved, &outer_stack_, &outer_stack_bytes_);
    return;
  }
  __sanitizer_start_switch_fiber(&saved, outer_stack_, outer_stack_bytes_);
  _longjmp(outside_, 1);
}

}  // namespace jaxattn::emulator
