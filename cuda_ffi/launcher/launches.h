// The kernel launches that a call asks for. The GPU's launcher and the emulator share this code.
#pragma once

#include "common_ffi/xla_call.h"

namespace jaxattn::cuda {

struct Launch {
  std::string entry;
  unsigned blocks, threads, shared_bytes;
  int round;  // For the backward pass's main kernel: how many of its launches come before this one.
};

// The compiled kernels of one pass, and how to launch them. Its string views point into the
// caller's memory.
struct Program {
  std::string_view digest;  // A hash that identifies the compiled kernels.
  std::string_view image;   // The cubin. The emulator has none.
  int64_t checksum;
  std::string_view signature;
  bool aligned;
  std::vector<Launch> launches;
  // The number of splits of the keys, the queries in a tile, and the floats in its partial sums.
  Integers tiling;
  // The number of splits of the heads, the keys in a tile, and the floats in its partial sums.
  Integers head_tiling;
};

// The same on the direct route. _backends/cuda/programs.py declares both structures.
struct DirectKernels {
  const char *digest, *image;
  size_t image_bytes;
  int64_t checksum;
  const char* signature;
  bool aligned;
};

struct DirectProgram {
  const DirectKernels* kernels;
  const char* entries;
  // The tiling, the head tiling, and then each entry's blocks, threads and shared bytes.
  const int64_t* numbers;
};

Program read_program(ffi::Dictionary attributes);
Program read_program(const DirectProgram& given);

// Checks that the kernels were compiled for this call and that its scratch is large enough, and
// fills in the rest of its Params. The caller sets `round` for each launch.
void fit_call_to_program(Call& call, const Program& program);

}  // namespace jaxattn::cuda
