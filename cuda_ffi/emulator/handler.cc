// The entry points of the cuda_emulator back end. They take the same calls as the GPU's launcher.
#include <map>
#include <mutex>

#include "common_ffi/direct_call.h"
#include "cuda_ffi/emulator/machine.h"

namespace jaxattn::emulator {
namespace {

std::mutex mutex;
std::map<std::pair<std::string, std::string>, Kernel> kernels;  // By digest and entry.
Counters totals = {};

Kernel find_kernel(std::string_view digest, const std::string& entry) {
  const std::lock_guard lock(mutex);
  const auto found = kernels.find({std::string(digest), entry});
  require(found != kernels.end(), "the emulated kernel ", entry,
          " was not compiled in this process; cuda_emulator calls cannot be exported");
  return found->second;
}

void run_pass(Call call, const cuda::Program& program, int64_t shared_limit, int64_t seed) {
  cuda::fit_call_to_program(call, program);
  for (const Buffer& buffer : call.buffers) {
    if (buffer.writable) std::memset(buffer.data, kPoison, buffer.bytes);
  }
  for (const cuda::Launch& launch : program.launches) {
    require(launch.shared_bytes <= shared_limit, launch.entry, " asks for ", launch.shared_bytes,
            " bytes of shared memory, and the GPU has ", shared_limit);
    call.params.round = launch.round;
    const Counters counted = Machine::run(find_kernel(program.digest, launch.entry), launch, call,
                                          static_cast<u32>(seed));
    const std::lock_guard lock(mutex);
    totals.bank_conflicts += counted.bank_conflicts;
    totals.bytes_read += counted.bytes_read;
    totals.bytes_written += counted.bytes_written;
    totals.matrix_instructions += counted.matrix_instructions;
  }
}

ffi::Error emulate(ffi::RemainingArgs args, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return report_to_xla([&] {
    run_pass(read_call(xla_request(args, results, attributes)), cuda::read_program(attributes),
             attribute<int64_t>(attributes, "shared_limit"),
             attribute<int64_t>(attributes, "seed"));
  });
}

}  // namespace

JAXATTN_EXPORT void jaxattn_emulator_add_kernel(const char* digest, const char* entry,
                                                Kernel kernel) {
  const std::lock_guard lock(mutex);
  kernels[{digest, entry}] = kernel;
}

// Returns the counts of all launches since the last call, and resets them.
JAXATTN_EXPORT void jaxattn_emulator_take_counters(Counters* to) {
  const std::lock_guard lock(mutex);
  *to = std::exchange(totals, {});
}

JAXATTN_EXPORT Status jaxattn_emulator_launch(const Options* options, const char* names,
                                              int arguments, const DLTensor* tensors,
                                              const cuda::DirectProgram* program,
                                              int shared_limit) {
  return report_to_python([&] {
    run_pass(read_call(direct_request(*options, names, arguments, tensors, kDLCPU)),
             cuda::read_program(*program), shared_limit, 0);
  });
}

JAXATTN_EXPORT XLA_FFI_Handler jaxattn_cuda_emulator;
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxattn_cuda_emulator, emulate,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

}  // namespace jaxattn::emulator
