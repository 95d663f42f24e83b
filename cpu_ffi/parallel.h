// Runs tasks on XLA's thread pool and on the calling thread.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "common_ffi/call.h"

namespace jaxattn::cpu {

// Calls run(task, worker) for every task, with worker < workers. The caller waits for the tasks and
// never for the pool, so a pool that is busy (or that it is itself a part of) cannot block it.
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
  const auto work = [progress, tasks, run = &run](int worker) {
    i64 finished = 0;
    for (i64 task; (task = progress->next++) < tasks; ++finished) (*run)(task, worker);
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

}  // namespace jaxattn::cpu
