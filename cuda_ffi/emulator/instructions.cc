#include "cuda_ffi/emulator/instructions.h"

#include "cuda_ffi/emulator/machine.h"

namespace jaxattn::emulator {

namespace {

void check_words_arrived(const void* value, int bytes) {
  for (int at = 0; at + 4 <= bytes; at += 4) {
    u32 word;
    std::memcpy(&word, static_cast<const char*>(value) + at, 4);
    check_arrived(word);
  }
}

void run_mma(Stop instruction, const MmaRegisters& operands, float* c) {
  Machine& machine = Machine::current();
  MmaRegisters& registers = machine.warp().mma[machine.lane()] = operands;
  std::copy_n(c, 4, registers.c);
  machine.stop(instruction);
  std::copy_n(registers.c, 4, c);
}

}  // namespace

int thread_index() { return Machine::current().thread; }

int block_index() { return Machine::current().block; }

void barrier(int line) { Machine::current().stop({Stop::kBarrier, line}); }

void load_global(void* to, const char* from, int bytes) {
  Machine& machine = Machine::current();
  check_global(machine.call.buffers, from, bytes, false);
  machine.counters.bytes_read += bytes;
  std::memcpy(to, from, bytes);
}

void store_global(char* to, const void* from, int bytes) {
  Machine& machine = Machine::current();
  check_global(machine.call.buffers, to, bytes, true);
  check_words_arrived(from, bytes);
  machine.counters.bytes_written += bytes;
  std::memcpy(to, from, bytes);
}

void load_shared(void* to, u32 from, int bytes) {
  Machine& machine = Machine::current();
  machine.shared.read(machine.thread, from, to, bytes);
  machine.warp().accesses.record(__builtin_return_address(0), machine.lane(), from, bytes);
}

void store_shared(u32 to, const void* from, int bytes) {
  Machine& machine = Machine::current();
  check_words_arrived(from, bytes);
  machine.shared.write(machine.thread, to, from, bytes);
  machine.warp().accesses.record(__builtin_return_address(0), machine.lane(), to, bytes);
}

void copy_async(u32 to, const char* from, int bytes, bool should_read) {
  Machine& machine = Machine::current();
  PendingCopy copy = {to, bytes, {}};
  if (reinterpret_cast<uintptr_t>(from) % bytes != 0) fault("misaligned asynchronous copy");
  if (should_read) load_global(copy.data, from, bytes);
  machine.shared.start_copy(machine.thread, to, bytes);
  machine.pending_copies().push_back(copy);
  machine.warp().accesses.record(__builtin_return_address(0), machine.lane(), to, bytes);
}

void wait_for_copies() {
  Machine& machine = Machine::current();
  for (const PendingCopy& copy : machine.pending_copies())
    machine.shared.finish_copy(machine.thread, copy.to, copy.data, copy.bytes);
  machine.pending_copies().clear();
}

void fence_async_proxy() { Machine::current().shared.fence_async_proxy(thread_index()); }

// Faults if `bits` is the marker of an accumulator in flight. A kernel without wgmma is exempt,
// because one of its inputs may hold the same NaN by chance.
void check_arrived(u32 bits) {
  if (comes_from_in_flight(bits) && Machine::current().warp().wgmma.history() != 0)
    fault("missing wgmma wait: an accumulator was read while its product was in flight");
}

void pin(void* registers, int bytes) {
  Machine& machine = Machine::current();
  machine.warp().wgmma.pin(machine.lane(), registers, bytes);
}

float shuffle_xor(float x, int lanes) {
  Machine& machine = Machine::current();
  float& slot = machine.warp().shuffled[machine.lane()];
  slot = x;
  machine.stop({Stop::kShuffle, lanes});
  return slot;
}

bool any_lane(bool x) {
  Machine& machine = Machine::current();
  bool& vote = machine.warp().votes[machine.lane()];
  vote = x;
  machine.stop({Stop::kVote, 0});
  return vote;
}

void load_matrices(u32* to, u32 row, bool transposed) {
  Machine& machine = Machine::current();
  machine.warp().matrix_rows[machine.lane()] = row;
  machine.stop({Stop::kLoadMatrices, transposed});
  std::copy_n(machine.warp().matrices[machine.lane()], 4, to);
}

void mma(Dtype type, float* c, const u32* a, u32 b0, u32 b1) {
  run_mma({Stop::kMma, static_cast<int>(type)}, {{a[0], a[1], a[2], a[3]}, {b0, b1}, {}}, c);
}

void mma_m16n8k8(float* c, u32 a0, u32 a1, u32 b) {
  run_mma({Stop::kTuringMma, 0}, {{a0, a1}, {b}, {}}, c);
}

void store_matrices(u32 row, const u32* from) {
  Machine& machine = Machine::current();
  machine.warp().matrix_rows[machine.lane()] = row;
  machine.warp().wgmma.check_readable(machine.lane(), from, 4);
  std::copy_n(from, 4, machine.warp().matrices[machine.lane()]);
  machine.stop({Stop::kStoreMatrices, 0});
}

void wgmma_fence() { Machine::current().stop({Stop::kWgmmaFence, 0}); }

void wgmma(const Wgmma& instruction, float* sums, const u32* a) {
  Machine& machine = Machine::current();
  machine.warp().wgmma.set_operands(machine.lane(), instruction, {sums, a});
  machine.stop({Stop::kWgmma, instruction.columns});
}

void wgmma_commit() { Machine::current().stop({Stop::kWgmmaCommit, 0}); }

void wgmma_wait(int pending) { Machine::current().stop({Stop::kWgmmaWait, pending}); }

}  // namespace jaxattn::emulator
