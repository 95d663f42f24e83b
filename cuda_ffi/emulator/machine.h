// Runs a kernel's blocks one at a time, with a fiber for each thread.
#pragma once

#include <deque>
#include <exception>
#include <random>

#include "cuda_ffi/emulator/banks.h"
#include "cuda_ffi/emulator/fiber.h"
#include "cuda_ffi/emulator/memory.h"
#include "cuda_ffi/emulator/wgmma_queue.h"
#include "cuda_ffi/launcher/launches.h"

namespace jaxattn::emulator {

using Kernel = void (*)(const Params&);

struct Counters {
  i64 bank_conflicts, bytes_read, bytes_written, matrix_instructions;
};

// Why a thread has paused. All the lanes of a warp must give the same reason.
struct Stop {
  enum Kind {
    kExit,
    kBarrier,
    kShuffle,
    kVote,
    kLoadMatrices,
    kStoreMatrices,
    kMma,
    kTuringMma,
    kWgmmaFence,
    kWgmma,
    kWgmmaCommit,
    kWgmmaWait
  } kind;
  int detail;  // Must also agree: for example, the barrier's line or the shuffle's mask.

  bool operator!=(Stop other) const { return kind != other.kind || detail != other.detail; }
};

struct Warp {
  Stop stops[kWarpSize];
  // The operands of the instruction at which the lanes wait, and then its results.
  float shuffled[kWarpSize];
  bool votes[kWarpSize];
  WarpAddresses matrix_rows;
  u32 matrices[kWarpSize][4];
  MmaRegisters mma[kWarpSize];
  WgmmaQueue wgmma;
  WarpAccessLog accesses;
};

struct PendingCopy {
  u32 to;
  int bytes;
  char data[SharedMemory::kCopyBytes];
};

class Machine {
 public:
  // Throws std::runtime_error at the kernel's first fault. `seed` orders blocks, warps and lanes.
  static Counters run(Kernel kernel, const cuda::Launch& launch, const Call& call, u32 seed);

  // For instructions.cc: the machine and the thread that are running.
  static Machine& current();
  Warp& warp() { return warps_[thread / kWarpSize]; }
  int lane() const { return thread % kWarpSize; }
  std::vector<PendingCopy>& pending_copies() { return pending_copies_[thread]; }
  void stop(Stop reason);

  const Call& call;
  SharedMemory shared;
  Counters counters = {};
  int block = 0, thread = 0;

 private:
  Machine(Kernel kernel, const cuda::Launch& launch, const Call& call, u32 seed);

  void run_block();
  void check_warpgroups(bool exiting) const;
  Stop advance_warp(int warp);
  void execute(Stop instruction, int warp);

  std::minstd_rand random_;
  std::deque<Fiber> fibers_;
  std::vector<Warp> warps_;
  std::vector<std::vector<PendingCopy>> pending_copies_;
  std::exception_ptr fault_;
};

}  // namespace jaxattn::emulator
