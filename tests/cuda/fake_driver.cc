// A strict fake of libcuda.so.1 with two GPUs, compiled against the real cuda.h. It rejects what
// the driver would, and logs the rest. Only streams that the caller created can be synchronised. It
// also gives XLA on the CPU a handler that calls the real ones with a stream.
#include <cuda.h>

#include <cstddef>
#include <cstring>
#include <deque>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "common_ffi/params.h"
#include "xla/ffi/api/c_api.h"

// Exported programs hold kernels that were compiled for these offsets.
static_assert(offsetof(jaxattn::Params, window_left) == 64);
static_assert(offsetof(jaxattn::Params, query) == 96);
static_assert(offsetof(jaxattn::Params, query_grad_parts) == 96 + 21 * 80);

struct CUctx_st {
  unsigned long long id;
};
struct CUstream_st {
  CUctx_st* context;
  bool is_private = false;
};
struct CUmod_st {
  unsigned long long context_id;
  std::string image;
};
struct CUfunc_st {
  CUmod_st* module;
  std::string name;
  unsigned shared_limit;
};

namespace {

constexpr unsigned kDefaultSharedLimit = 48 * 1024, kCardSharedLimit = 99 * 1024;

CUctx_st contexts[2] = {{1}, {2}};
CUstream_st streams[2] = {{&contexts[0]}, {&contexts[1]}};
thread_local std::vector<CUctx_st*> context_stack;
std::deque<CUmod_st> modules;
std::deque<CUfunc_st> functions;
std::map<CUdeviceptr, std::vector<char>> allocations;
bool initialized = false;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

std::ostringstream events;
std::string failing;
bool capturing = false, initializes = true;
CUstream_st* current_stream = nullptr;
XLA_FFI_Handler *initialize_handler, *execute_handler;

bool is_current(unsigned long long id) {
  return !context_stack.empty() && context_stack.back()->id == id;
}

bool disturbs_capture() { return capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED; }

bool is_allocated(CUdeviceptr memory, size_t bytes) {
  return allocations.count(memory) && bytes <= allocations[memory].size();
}

}  // namespace

#define FAIL_IF_ASKED() \
  if (failing == __func__) return CUDA_ERROR_OUT_OF_MEMORY

extern "C" {

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned flags) {
  initialized = flags == 0;
  return CUDA_SUCCESS;
}

// A device's handle is not its ordinal.
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (!initialized) return CUDA_ERROR_NOT_INITIALIZED;
  if (ordinal < 0 || ordinal > 1) return CUDA_ERROR_INVALID_DEVICE;
  *device = 100 + ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (device != 100 && device != 101) return CUDA_ERROR_INVALID_DEVICE;
  *context = &contexts[device - 100];
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  *stream = new CUstream_st{context_stack.back(), true};
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  FAIL_IF_ASKED();
  if (!stream || !stream->is_private) return CUDA_ERROR_NOT_PERMITTED;
  return disturbs_capture() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  delete stream;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* memory, size_t bytes) {
  FAIL_IF_ASKED();
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (disturbs_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  std::vector<char> block(bytes);
  *memory = reinterpret_cast<CUdeviceptr>(block.data());
  allocations[*memory] = std::move(block);
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr memory) {
  if (disturbs_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return allocations.erase(memory) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  if (!is_allocated(to, bytes) || !stream || !stream->is_private) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(allocations[to].data(), from, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  if (!is_allocated(from, bytes) || !stream || !stream->is_private) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(to, allocations[from].data(), bytes);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  FAIL_IF_ASKED();
  if (stream != &streams[0] && stream != &streams[1]) return CUDA_ERROR_INVALID_HANDLE;
  *context = stream->context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  FAIL_IF_ASKED();
  *id = context->id;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  FAIL_IF_ASKED();
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  FAIL_IF_ASKED();
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (disturbs_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (reinterpret_cast<uintptr_t>(image) % 8 || std::memcmp(image, "\177ELF", 4))
    return CUDA_ERROR_INVALID_IMAGE;
  const char* bytes = static_cast<const char*>(image);
  uint64_t section_table;
  std::memcpy(&section_table, bytes + 40, sizeof(section_table));
  *module = &modules.emplace_back(CUmod_st{context_stack.back()->id, {bytes, section_table}});
  events << "load " << context_stack.back()->id << '\n';
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  FAIL_IF_ASKED();
  if (!is_current(module->context_id)) return CUDA_ERROR_INVALID_CONTEXT;
  if (module->image.find(std::string(".text.") + name + '\0') == std::string::npos)
    return CUDA_ERROR_NOT_FOUND;
  *function = &functions.emplace_back(CUfunc_st{module, name, kDefaultSharedLimit});
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  FAIL_IF_ASKED();
  if (!is_current(function->module->context_id)) return CUDA_ERROR_INVALID_CONTEXT;
  if (disturbs_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
      static_cast<unsigned>(value) > kCardSharedLimit) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  function->shared_limit = value;
  events << "limit " << function->module->context_id << ' ' << function->name << '\n';
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void** arguments, void** extra) {
  FAIL_IF_ASKED();
  const auto id = function->module->context_id;
  // The null stream is that of the current context.
  const bool is_private = stream && stream->is_private;
  if ((stream != current_stream && !is_private) || (stream && stream->context->id != id) ||
      !is_current(id))
    return CUDA_ERROR_INVALID_HANDLE;
  if (grid_x == 0 || grid_y * grid_z != 1 || block_x > 1024 || block_y * block_z != 1 ||
      shared > function->shared_limit || !arguments || extra) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const auto& p = *static_cast<const jaxattn::Params*>(arguments[0]);
  if (is_private) {
    if (!is_allocated(reinterpret_cast<CUdeviceptr>(p.query.data), 1))
      return CUDA_ERROR_ILLEGAL_ADDRESS;
    std::memcpy(p.out.data, p.query.data,
                jaxattn::byte_width(p.dtype));  // So that a test can follow the copies.
  }
  events << "launch " << id << ' ' << function->name << ' ' << grid_x << ' ' << block_x << ' '
         << shared << ' ' << p.queries << ' ' << reinterpret_cast<uintptr_t>(p.query.data) << '\n';
  return CUDA_SUCCESS;
}

void fake_set_handlers(XLA_FFI_Handler* initialize, XLA_FFI_Handler* execute) {
  initialize_handler = initialize;
  execute_handler = execute;
}

void fake_prepare(int stream, bool with_initialize, const char* failing_function) {
  current_stream = &streams[stream];
  initializes = with_initialize;
  failing = failing_function;
}

// For the direct route. Returns the stream that launches must use: that of a GPU, or null for -1.
CUstream fake_prepare_direct(int stream, bool is_capturing, const char* failing_function) {
  context_stack.clear();
  capturing = is_capturing;
  failing = failing_function;
  return current_stream = stream < 0 ? nullptr : &streams[stream];
}

bool fake_is_left_as_found() {
  return context_stack.empty() && allocations.empty() &&
         capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

// As when a context is destroyed and the next one gets its address.
void fake_replace_context(int index) { contexts[index].id += 2; }

const char* fake_take_events() {
  static std::string taken;
  taken = events.str();
  events.str("");
  return taken.c_str();
}

// Asks a handler for its traits, as XLA does when it is registered.
bool fake_allows_capture(XLA_FFI_Handler* handler) {
  XLA_FFI_Metadata metadata = {};
  metadata.struct_size = XLA_FFI_Metadata_STRUCT_SIZE;
  XLA_FFI_Metadata_Extension extension = {
      {XLA_FFI_Metadata_Extension_STRUCT_SIZE, XLA_FFI_Extension_Metadata, nullptr}, &metadata};
  XLA_FFI_CallFrame frame = {};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.extension_start = &extension.extension_base;
  return !handler(&frame) && metadata.traits & XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
}

XLA_FFI_Error* fake_handler(XLA_FFI_CallFrame* original) {
  if (original->extension_start) return execute_handler(original);  // XLA asks for metadata.
  std::vector<char> api_bytes(original->api->struct_size);
  auto* api =
      static_cast<XLA_FFI_Api*>(std::memcpy(api_bytes.data(), original->api, api_bytes.size()));
  api->XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = current_stream;
    return nullptr;
  };
  XLA_FFI_CallFrame frame = *original;
  frame.api = api;
  // The thread starts in the wrong context, and must end in it.
  context_stack = {&contexts[current_stream == &streams[0]]};
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  XLA_FFI_Error* error = initializes ? initialize_handler(&frame) : nullptr;
  capturing = initializes;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  if (!error) error = execute_handler(&frame);
  capturing = false;
  if (context_stack.size() != 1) events << "unbalanced\n";
  return error;
}

}  // extern "C"
