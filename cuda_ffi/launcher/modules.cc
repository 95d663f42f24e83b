#include "cuda_ffi/launcher/modules.h"

#include <cstring>
#include <map>
#include <mutex>

namespace jaxattn::cuda {
namespace {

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
  void load_once(const Program& program) {
    if (handle_) return;
    // cuModuleLoadData takes no size and trusts the image, so it is checked here.
    const std::string_view image = program.image;
    require(image.substr(0, 4) == "\177ELF" && crc32(image) == program.checksum,
            "the kernels' image is damaged; export the program again");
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

}  // namespace

std::vector<CUfunc_st*> load(const Program& program, const CurrentContext& context) {
  struct Entry {
    std::mutex mutex;  // Per entry, because a load that waits for one GPU must not stall others.
    Module module;
  };
  static std::mutex table_mutex;
  static auto& table = *new std::map<std::pair<unsigned long long, std::string>, Entry>;
  std::unique_lock table_lock(table_mutex);
  Entry& entry = table[{context.id(), std::string(program.digest)}];
  table_lock.unlock();

  const std::lock_guard lock(entry.mutex);
  entry.module.load_once(program);
  std::vector<CUfunc_st*> functions;
  for (const Launch& launch : program.launches)
    functions.push_back(entry.module.function_for(launch));
  return functions;
}

void launch(Call call, const Program& program, const CurrentContext& context, CUstream_st* stream) {
  fit_call_to_program(call, program);
  const auto functions = load(program, context);
  void* arguments[] = {&call.params};
  for (size_t i = 0; i < functions.size(); ++i) {
    const Launch& grid = program.launches[i];
    call.params.round = grid.round;  // The driver copies Params at each launch.
    driver().launch(functions[i], grid.blocks, 1, 1, grid.threads, 1, 1, grid.shared_bytes, stream,
                    arguments, nullptr);
  }
}

}  // namespace jaxattn::cuda
