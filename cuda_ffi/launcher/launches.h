// The launches that a call asks for. The driver's launcher and the emulator read them alike.
#pragma once

#include "common_ffi/call.h"

namespace jaxattn::cuda {

struct Launch {
  std::string entry;
  unsigned blocks, threads, shared_bytes;
};

struct Program {
  std::string digest;  // Names the compiled kernels by their content.
  std::vector<Launch> launches;
};

Program read_program(ffi::Dictionary attributes);

// Checks that the kernels were compiled for this call and that its scratch is large enough, and
// completes the parameter block.
void fit_call_to_program(Call& call, ffi::Dictionary attributes);

}  // namespace jaxattn::cuda
