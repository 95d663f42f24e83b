// A function that can pause. ucontext starts it, and _longjmp does the switching, because
// swapcontext makes a system call every time.
#pragma once

#include <setjmp.h>

#include <functional>
#include <memory>

namespace jaxattn::emulator {

class Fiber {
 public:
  // `body` must neither return nor throw. A paused fiber is dropped without unwinding.
  explicit Fiber(std::function<void()> body);

  void resume();
  void pause();  // From inside the body.

 private:
  static void enter();

  std::function<void()> body_;
  std::unique_ptr<char[]> stack_;
  bool started_ = false;
  jmp_buf inside_, outside_;
  const void* outer_stack_ = nullptr;
  size_t outer_stack_bytes_ = 0;
};

}  // namespace jaxattn::emulator
