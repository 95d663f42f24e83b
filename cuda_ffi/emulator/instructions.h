// The instructions that an emulated kernel calls. They act on the thread that is running.
#pragma once

#include "common_ffi/params.h"
#include "cuda_ffi/ptx/descriptor.h"

#pragma GCC visibility push(default)
namespace jaxattn::emulator {

// The address at which a block's shared memory starts. A GPU reserves what lies below.
constexpr u32 kSharedBase = 1024;

// The marker that an accumulator holds while its wgmma is in flight. It is a signalling NaN, so
// arithmetic changes only its quiet bit, and passes the other bits on to the result.
constexpr u32 kInFlight = 0x7f81a5a5u;
inline bool comes_from_in_flight(u32 bits) { return (bits & 0x7fbfffffu) == kInFlight; }

struct SharedOperand {
  u64 descriptor;
  Major major;
};

struct Wgmma {
  Dtype type;
  int columns;
  SharedOperand a, b;
  bool accumulate;
};

int thread_index();
int block_index();
void barrier(int line);

void load_global(void* to, const char* from, int bytes);
void store_global(char* to, const void* from, int bytes);
void load_shared(void* to, u32 from, int bytes);
void store_shared(u32 to, const void* from, int bytes);
void copy_async(u32 to, const char* from, int bytes, bool should_read);
void wait_for_copies();
void fence_async_proxy();
void check_arrived(u32 bits);
void pin(void* registers, int bytes);

// These need the whole warp.
float shuffle_xor(float x, int lanes);
bool any_lane(bool x);
void load_matrices(u32* to, u32 row, bool transposed);
void mma(Dtype type, float* c, const u32* a, u32 b0, u32 b1);
void mma_m16n8k8(float* c, u32 a0, u32 a1, u32 b);
void store_matrices(u32 row, const u32* from);

// These need the whole warpgroup.
void wgmma_fence();
void wgmma(const Wgmma& instruction, float* sums, const u32* a);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace jaxattn::emulator
#pragma GCC visibility pop
