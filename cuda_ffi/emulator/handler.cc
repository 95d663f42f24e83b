// The XLA handler of the cuda_emulator back end. It takes the same call as the driver's launcher.
#include <map>
#include <mutex>

#include "cuda_ffi/emulator/machine.h"

namespace jaxattn::emulator {
namespace {

std::mutex mutex;
std::map<std::pair<std::string, std::string>, Kernel> kernels;  // By digest and entry.
Counters totals = {};

Kernel find_kernel(const std::string& digest, const std::string& entry) {
  const std::lock_guard lock(mutex);
  const auto found = kernels.find({digest, entry});
  require(found != kernels.end(), "the emulated kernel ", entry,
          " was not compiled in this process; cuda_emulator calls cannot be exported");
  return found->second;
}

ffi::Error emulate(ffi::RemainingArgs args, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return report_errors([&] {
    Call call = read_call(args, results, attributes);
    cuda::fit_call_to_program(call, attributes);
    const cuda::Program program = cuda::read_program(attributes);
    const auto shared_limit = attribute<int64_t>(attributes, "shared_limit");
    const auto seed = static_cast<u32>(attribute<int64_t>(attributes, "seed"));
    for (const Buffer& buffer : call.buffers) {
      if (buffer.writable) std::memset(buffer.data, kPoison, buffer.bytes);
    }
    for (const cuda::Launch& launch : program.launches) {
      require(launch.shared_bytes <= shared_limit, launch.entry, " asks for ", launch.shared_bytes,
              " bytes of shared memory, and the card has ", shared_limit);
      const Counters counted =
          Machine::run(find_kernel(program.digest, launch.entry), launch, call, seed);
      const std::lock_guard lock(mutex);
      totals.bank_conflicts += counted.bank_conflicts;
      totals.bytes_read += counted.bytes_read;
      totals.bytes_written += counted.bytes_written;
      totals.matrix_instructions += counted.matrix_instructions;
    }
  });
}

}  // namespace

JAXATTN_EXPORT void jaxattn_emulator_add_kernel(const char* digest, const char* entry,
                                                Kernel kernel) {
  const std::lock_guard lock(mutex);
  kernels[{digest, entry}] = kernel;
}

// What the launches since the last call have counted.
JAXATTN_EXPORT void jaxattn_emulator_take_counters(Counters* to) {
  const std::lock_guard lock(mutex);
  *to = std::exchange(totals, {});
}

JAXATTN_EXPORT XLA_FFI_Handler jaxattn_cuda_emulator;
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxattn_cuda_emulator, emulate,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

}  // namespace jaxattn::emulator
