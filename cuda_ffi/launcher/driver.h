// The few functions of the CUDA driver that the launcher needs. They are looked up at run time, so
// building needs no CUDA toolkit. The tests' double of the driver is compiled against cuda.h.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

struct CUctx_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

namespace jaxattn::cuda {

constexpr int kMaxDynamicSharedBytes = 8;  // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

inline void* driver_symbol(const char* name) {
  // A failure throws, so a later call tries again.
  static void* const library = [] {
    void* handle = dlopen("libcuda.so.1", RTLD_NOW);
    if (!handle)
      throw std::runtime_error(std::string("the CUDA driver did not load: ") + dlerror());
    return handle;
  }();
  void* symbol = dlsym(library, name);
  if (!symbol)
    throw std::runtime_error(std::string("the CUDA driver is too old: it lacks ") + name);
  return symbol;
}

template <class... Args>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Args...)>(driver_symbol(name))) {}

  int unchecked(Args... args) const { return function_(args...); }

  void operator()(Args... args) const {
    if (const int result = unchecked(args...)) {
      const char* error = nullptr;
      DriverFunction<int, const char**>("cuGetErrorName").unchecked(result, &error);
      throw std::runtime_error(std::string(name_) +
                               " failed: " + (error ? error : std::to_string(result)));
    }
  }

 private:
  const char* name_;
  int (*function_)(Args...);
};

struct Driver {
  DriverFunction<CUstream_st*, CUctx_st**> stream_context{"cuStreamGetCtx"};
  DriverFunction<CUctx_st*, unsigned long long*> context_id{"cuCtxGetId"};
  DriverFunction<CUctx_st*> push_context{"cuCtxPushCurrent_v2"};
  DriverFunction<CUctx_st**> pop_context{"cuCtxPopCurrent_v2"};
  DriverFunction<CUmod_st**, const void*> load_module{"cuModuleLoadData"};
  DriverFunction<CUfunc_st**, CUmod_st*, const char*> module_function{"cuModuleGetFunction"};
  DriverFunction<CUfunc_st*, int, int> set_function_attribute{"cuFuncSetAttribute"};
  DriverFunction<CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                 CUstream_st*, void**, void**>
      launch{"cuLaunchKernel"};
};

inline const Driver& driver() {
  static const Driver instance;
  return instance;
}

}  // namespace jaxattn::cuda
