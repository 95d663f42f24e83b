// The few functions of the CUDA driver that the launcher needs. They are looked up at run time, so
// building needs no CUDA toolkit. The tests check their signatures with a fake driver that is
// compiled against cuda.h.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "common_ffi/call.h"

struct CUctx_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

namespace jaxattn::cuda {

constexpr int kMaxDynamicSharedBytes = 8;   // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
constexpr int kErrorOutOfMemory = 2;        // CUDA_ERROR_OUT_OF_MEMORY
constexpr int kRelaxedCapture = 2;          // CU_STREAM_CAPTURE_MODE_RELAXED
constexpr unsigned kNonBlockingStream = 1;  // CU_STREAM_NON_BLOCKING

using DevicePointer = unsigned long long;

inline void* driver_symbol(const char* name) {
  // A failure throws, so a later call tries again.
  static void* const library = [] {
    void* handle = dlopen("libcuda.so.1", RTLD_NOW);
    if (!handle)
      throw std::runtime_error(
          std::string("the CUDA driver did not load; install NVIDIA's driver: ") + dlerror());
    return handle;
  }();
  void* symbol = dlsym(library, name);
  if (!symbol)
    throw std::runtime_error(
        std::string("the CUDA driver is too old; upgrade it to one that has ") + name);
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
      const auto message =
          std::string(name_) + " failed: " + (error ? error : std::to_string(result));
      if (result == kErrorOutOfMemory) throw OutOfMemory(message);
      throw std::runtime_error(message);
    }
  }

 private:
  const char* name_;
  int (*function_)(Args...);
};

struct Driver {
  DriverFunction<unsigned> initialize{"cuInit"};
  DriverFunction<int*, int> device{"cuDeviceGet"};
  DriverFunction<CUctx_st**, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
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

  // Only the self-check uses these.
  DriverFunction<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  DriverFunction<CUstream_st**, unsigned> create_stream{"cuStreamCreate"};
  DriverFunction<CUstream_st*> synchronize{"cuStreamSynchronize"};
  DriverFunction<CUstream_st*> destroy_stream{"cuStreamDestroy_v2"};
  DriverFunction<DevicePointer*, size_t> allocate{"cuMemAlloc_v2"};
  DriverFunction<DevicePointer> free{"cuMemFree_v2"};
  DriverFunction<DevicePointer, const void*, size_t, CUstream_st*> upload{"cuMemcpyHtoDAsync_v2"};
  DriverFunction<void*, DevicePointer, size_t, CUstream_st*> download{"cuMemcpyDtoHAsync_v2"};
};

inline const Driver& driver() {
  static const Driver instance;
  return instance;
}

}  // namespace jaxattn::cuda
