// What mma, ldmatrix and stmatrix do to a warp's registers. A test compares them with CuTe's
// layouts.
#pragma once

#include "common_ffi/params.h"

namespace jaxattn::emulator {

constexpr int kWarpSize = 32;

struct MmaRegisters {
  u32 a[4], b[2];
  float c[4];
};

// m16n8k16 for the 16-bit types, and m16n8k8 in TF32 for float32.
void multiply_accumulate(Dtype type, MmaRegisters (&lanes)[kWarpSize]);

// Turing's float16 instruction. It takes a[0], a[1] and b[0].
void multiply_accumulate_m16n8k8(MmaRegisters (&lanes)[kWarpSize]);

// `rows[lane]` holds the 16 bytes that the lane pointed at.
void distribute_matrices(const u16 (&rows)[kWarpSize][8], bool transposed,
                         u32 (&lanes)[kWarpSize][4]);
void collect_matrices(const u32 (&lanes)[kWarpSize][4], u16 (&rows)[kWarpSize][8]);

}  // namespace jaxattn::emulator
