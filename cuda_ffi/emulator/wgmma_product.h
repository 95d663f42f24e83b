// What one wgmma instruction computes. A test compares it with CuTe's descriptors and layouts.
#pragma once

#include <functional>

#include "cuda_ffi/emulator/instructions.h"
#include "cuda_ffi/emulator/tensor_core.h"

namespace jaxattn::emulator {

// Returns the shared-memory address of an operand's element. `index` is its M or N.
u32 element_address(SharedOperand operand, int index, int depth);

// Returns the 8 elements at an address in shared memory.
using ReadChunk = std::function<const u16*(u32 address)>;

struct WgmmaRegisters {
  float* sums;
  const u32* a;  // Null if the left operand is in shared memory.
};

// Computes the 16 rows of the warpgroup's `warp`.
void multiply_accumulate(const Wgmma& instruction, int warp, const ReadChunk& read,
                         const WgmmaRegisters (&lanes)[kWarpSize]);

}  // namespace jaxattn::emulator
