// The XLA handlers of the cuda back end. A call carries its compiled kernels, so it stays valid in
// JAX's compilation cache and in an export. Nothing here waits for the device.
#include <cstring>
#include <map>
#include <mutex>

#include "cuda_ffi/launcher/driver.h"
#include "cuda_ffi/launcher/launches.h"

namespace jaxattn::cuda {
namespace {

// Makes the stream's context current for a scope, whichever one the thread had.
class StreamContext {
 public:
  explicit StreamContext(CUstream_st* stream) {
    CUctx_st* context = nullptr;
    driver().stream_context(stream, &context);
    driver().context_id(context, &id_);
    driver().push_context(context);
  }
  StreamContext(const StreamContext&) = delete;
  ~StreamContext() {
    CUctx_st* popped = nullptr;
    driver().pop_context.unchecked(&popped);
  }

  // Unlike its address, this is never given to another context.
  unsigned long long id() const { return id_; }

 private:
  unsigned long long id_ = 0;
};

u32 crc32(std::string_view bytes) {
  u32 crc = ~0u;
  for (const char byte : bytes) {
    crc ^= static_cast<u8>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0xedb88320u : 0);
  }
  return ~crc;
}

// A program's kernels in one context.
class Module {
 public:
  void load_once(ffi::Dictionary attributes) {
    if (handle_) return;
    // The driver takes no size, and trusts what it is given.
    const auto image = attribute<std::string_view>(attributes, "image");
    require(image.substr(0, 4) == "\177ELF" &&
                crc32(image) == attribute<int64_t>(attributes, "checksum"),
            "the kernels' image is damaged");
    image_.resize(image.size() / sizeof(i64) + 1);
    std::memcpy(image_.data(), image.data(), image.size());
    CUmod_st* loaded = nullptr;
    driver().load_module(&loaded, image_.data());
    handle_ = loaded;
  }

  CUfunc_st* function_for(const Launch& launch) {
    auto found = functions_.find(launch.entry);
    if (found == functions_.end()) {
      CUfunc_st* function = nullptr;
      driver().module_function(&function, handle_, launch.entry.c_str());
      driver().set_function_attribute(function, kMaxDynamicSharedBytes,
                                      static_cast<int>(launch.shared_bytes));
      found = functions_.emplace(launch.entry, function).first;
    }
    return found->second;
  }

 private:
  std::vector<i64> image_;  // Aligned, and kept because the driver may load lazily.
  CUmod_st* handle_ = nullptr;
  std::map<std::string, CUfunc_st*> functions_;
};

std::vector<CUfunc_st*> functions_of(const Program& program, const StreamContext& context,
                                     ffi::Dictionary attributes) {
  struct Entry {
    std::mutex mutex;  // One each: loading can wait for its own card, and must not stall another.
    Module module;
  };
  static std::mutex table_mutex;
  static auto& table = *new std::map<std::pair<unsigned long long, std::string>, Entry>;
  std::unique_lock table_lock(table_mutex);
  Entry& entry = table[{context.id(), program.digest}];
  table_lock.unlock();

  const std::lock_guard lock(entry.mutex);
  entry.module.load_once(attributes);
  std::vector<CUfunc_st*> functions;
  for (const Launch& launch : program.launches)
    functions.push_back(entry.module.function_for(launch));
  return functions;
}

// XLA calls this before it runs or captures any of the program's work.
ffi::Error initialize(CUstream_st* stream, ffi::RemainingArgs, ffi::RemainingRets,
                      ffi::Dictionary attributes) {
  return report_errors(
      [&] { functions_of(read_program(attributes), StreamContext(stream), attributes); });
}

ffi::Error execute(CUstream_st* stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return report_errors([&] {
    Call call = read_call(args, results, attributes);
    fit_call_to_program(call, attributes);
    const Program program = read_program(attributes);
    const StreamContext context(stream);
    const auto functions = functions_of(program, context, attributes);
    void* arguments[] = {&call.params};
    for (size_t i = 0; i < functions.size(); ++i) {
      const Launch& launch = program.launches[i];
      driver().launch(functions[i], launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes,
                      stream, arguments, nullptr);
    }
  });
}

template <ffi::ExecutionStage kStage>
auto binding() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<CUstream_st*>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs();
}

}  // namespace

JAXATTN_EXPORT XLA_FFI_Handler jaxattn_cuda_initialize, jaxattn_cuda_execute;
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxattn_cuda_initialize, initialize,
                              binding<ffi::ExecutionStage::kInitialize>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxattn_cuda_execute, execute,
                              binding<ffi::ExecutionStage::kExecute>());

}  // namespace jaxattn::cuda
