// The instructions that an emulated kernel calls. They act on the thread that is running.
#pragma once

#include "common_ffi/params.h"

#pragma GCC visibility push(default)
namespace jaxattn::emulator {

int thread_index();
int block_index();
void barrier(int line);

void load_global(void* to, const char* from, int bytes);
void store_global(char* to, const void* from, int bytes);
void load_shared(void* to, u32 from, int bytes);
void store_shared(u32 to, const void* from, int bytes);
void copy_async(u32 to, const char* from, bool real);
void wait_for_copies();

// These need the whole warp.
float shuffle_xor(float x, int lanes);
bool any_lane(bool x);
void load_matrices(u32* to, u32 row, bool transposed);
void mma(Dtype type, float* c, const u32* a, u32 b0, u32 b1);

}  // namespace jaxattn::emulator
#pragma GCC visibility pop
