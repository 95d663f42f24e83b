// Runs tasks on the threads of the framework that made the call, and on the calling thread.
#pragma once

#include <atomic>
#include <condition_variable>
#include <future>
#include <memory>
#include <mutex>

#include "common_ffi/xla_call.h"

namespace jaxattn::cpu {

// Treats subnormal numbers as zero for a scope, as XLA's threads always do. Tiny softmax weights
// would otherwise slow the products, and give each framework's threads different last bits.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(read()) { write(saved_ | kFlags); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlags = 0x8040;  // MXCSR's flush-to-zero and denormals-are-zero.
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t state) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(state)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlags = 1 << 24;  // FPCR's flush-to-zero.
  static uint64_t read() {
    uint64_t state;
    asm volatile("mrs %0, fpcr" : "=r"(state));
    return state;
  }
  static void write(uint64_t state) { asm volatile("msr fpcr, %0" : : "r"(state)); }
#else
  static constexpr uint64_t kFlags = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif
  const uint64_t saved_;
};

// Runs tasks until none is left, and returns how many this worker took. It takes ranges of
// consecutive tasks that get shorter (guided scheduling): in a long range each task can prefetch
// for the next, and short ones let the threads finish together.
template <class Run>
i64 take_tasks(std::atomic<i64>& next, i64 tasks, int workers, const Run* run, int worker) {
  const FlushSubnormals flush;
  i64 taken = 0;
  for (i64 begin = next; begin < tasks;) {
    const i64 end = workers == 1 ? tasks : begin + ceil_div<i64>(tasks - begin, 4 * workers);
    if (!next.compare_exchange_weak(begin, end)) continue;
    (*run)(begin, end, worker);
    taken += end - begin;
    begin = end;
  }
  return taken;
}

// Runs all the tasks by calls of run(begin, end, worker), where worker < workers. The caller works
// too, and waits only for the tasks to finish, so it cannot deadlock if it is itself a thread of a
// busy pool.
template <class Run>
void parallel_for(ffi::ThreadPool& pool, int workers, i64 tasks, const Run& run) {
  struct Progress {
    std::atomic<i64> next{0};
    std::mutex mutex;
    std::condition_variable changed;
    i64 finished = 0;
  };
  // A worker that starts after the call has returned finds no task, and touches only this.
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, tasks, workers, run = &run](int worker) {
    const i64 finished = take_tasks(progress->next, tasks, workers, run, worker);
    const std::lock_guard lock(progress->mutex);
    progress->finished += finished;
    if (progress->finished == tasks) progress->changed.notify_one();
  };
  for (int worker = 1; worker < lesser<i64>(workers, tasks); ++worker) {
    pool.Schedule([work, worker] { work(worker); });
  }
  work(0);
  std::unique_lock lock(progress->mutex);
  progress->changed.wait(lock, [&] { return progress->finished == tasks; });
}

// The caller's thread pool on the direct route, which is normally torch's.
struct CallersPool {
  using Range = void (*)(int64_t begin, int64_t end, void* context);
  // The signature of torch_parallel_for in torch's stable C interface. It returns 0 on success.
  using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Range, void* context);

  int threads;
  ParallelFor parallel_for;  // If this is null, each stage starts and joins threads of its own.

  int num_threads() const { return threads; }
};

template <class Run>
void parallel_for(CallersPool& pool, int workers, i64 tasks, const Run& run) {
  std::atomic<i64> next{0};
  auto work = [&](int64_t worker) {
    take_tasks(next, tasks, workers, &run, static_cast<int>(worker));
  };
  const i64 useful = lesser<i64>(workers, tasks);
  if (useful > 1 && pool.parallel_for) {
    // A thread that receives several worker indices uses only the first, because all workers take
    // tasks from one queue.
    const CallersPool::Range range = [](int64_t begin, int64_t, void* context) {
      (*static_cast<decltype(work)*>(context))(begin);
    };
    if (pool.parallel_for(0, useful, 1, range, &work))
      throw std::runtime_error("the caller's thread pool failed; try torch.set_num_threads(1)");
    return;
  }
  std::vector<std::future<void>> others;  // Their destructors wait.
  for (int worker = 1; worker < useful; ++worker)
    others.push_back(std::async(std::launch::async, work, worker));
  work(0);
}

}  // namespace jaxattn::cpu
