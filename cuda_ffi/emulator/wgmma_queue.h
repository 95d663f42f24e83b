// Tracks one warp's wgmma instructions in flight, and enforces the PTX manual's rules for their
// registers.
#pragma once

#include <vector>

#include "cuda_ffi/emulator/memory.h"
#include "cuda_ffi/emulator/wgmma_product.h"

namespace jaxattn::emulator {

class WgmmaQueue {
 public:
  // These three are for one lane, and the others run once for the whole warp.
  void pin(int lane, void* registers, size_t bytes);
  void set_operands(int lane, const Wgmma& instruction, WgmmaRegisters registers);
  void check_readable(int lane, const u32* registers, size_t count) const;

  void fence();
  // Returns the number of m16n8k16 instructions that would do the same work.
  int start(int warp_in_group, SharedMemory& shared);
  void commit();
  void wait(int pending, SharedMemory& shared);

  bool empty() const { return chunks_.empty(); }
  // A hash of all the instructions so far. The warps of a warpgroup must agree on it.
  u64 history() const { return history_; }

 private:
  // Consecutive registers of one thread, and a separate copy of values for them.
  struct Registers {
    u32* first;
    std::vector<u32> values;
    i64 group = 0;  // The last commit group that uses them.

    bool overlaps(const u32* other, size_t count) const {
      return first < other + count && other < first + values.size();
    }
  };
  struct Lane {
    Wgmma instruction;
    WgmmaRegisters operands;
    std::vector<Registers> pinned, fenced;  // With their values when pinned or fenced.
    std::vector<Registers> sums;            // In flight, with the results to come.
    std::vector<Registers> inputs;          // In flight, with the values that they must keep.

    void require_fenced(const u32* first, size_t count) const;
    void require_untouched() const;
    WgmmaRegisters take_operands(i64 group);
    void deliver(i64 groups);
  };
  struct Chunk {
    u32 address;
    i64 group;
  };

  void record(u64 number) { history_ = (history_ + number) * 0x9e3779b97f4a7c15u + 1; }

  Lane lanes_[kWarpSize];
  std::vector<Chunk> chunks_;  // The shared memory that is being read.
  i64 open_group_ = 0;
  u64 history_ = 0;
};

}  // namespace jaxattn::emulator
