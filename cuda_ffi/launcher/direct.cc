// The entry points of the cuda back end for the direct route and for the self-check.
#include <map>
#include <mutex>

#include "common_ffi/direct_call.h"
#include "cuda_ffi/launcher/modules.h"

namespace jaxattn::cuda {
namespace {

// torch and XLA both work in the primary context. A stream cannot be asked for it, because torch's
// default stream is null, and autograd's threads may have no current context.
CUctx_st* primary_context(int ordinal) {
  static std::mutex mutex;
  static auto& retained = *new std::map<int, CUctx_st*>;
  const std::lock_guard lock(mutex);
  if (!retained.count(ordinal)) {
    int device = 0;
    CUctx_st* context = nullptr;
    driver().initialize(0);
    driver().device(&device, ordinal);
    driver().retain_primary_context(&context, device);
    retained[ordinal] = context;
  }
  return retained[ordinal];
}

// Lets this thread load and allocate for a scope, even while some stream is capturing a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver().exchange_capture_mode.unchecked(&mode_); }

 private:
  int mode_ = kRelaxedCapture;
};

// A stream and device memory that belong to neither torch nor XLA. The stream is non-blocking,
// because synchronising with the default stream would invalidate a graph capture.
class PrivateStream {
 public:
  PrivateStream() { driver().create_stream(&stream_, kNonBlockingStream); }
  PrivateStream(const PrivateStream&) = delete;
  ~PrivateStream() {
    driver().synchronize.unchecked(stream_);
    for (const DevicePointer memory : allocations_) driver().free.unchecked(memory);
    driver().destroy_stream.unchecked(stream_);
  }

  CUstream_st* get() const { return stream_; }

  char* upload(const Buffer& buffer) {
    DevicePointer memory = 0;
    driver().allocate(&memory, buffer.bytes);
    allocations_.push_back(memory);
    driver().upload(memory, buffer.data, buffer.bytes, stream_);
    return reinterpret_cast<char*>(memory);
  }

 private:
  CUstream_st* stream_ = nullptr;
  std::vector<DevicePointer> allocations_;
};

}  // namespace

JAXATTN_EXPORT Status jaxattn_cuda_load(const DirectProgram* program, int ordinal) {
  return report_to_python([&] {
    const CurrentContext context(primary_context(ordinal));
    const RelaxedCapture relaxed;
    load(read_program(*program), context);
  });
}

JAXATTN_EXPORT Status jaxattn_cuda_launch(const Options* options, const char* names, int arguments,
                                          const DLTensor* tensors, const DirectProgram* program,
                                          CUstream_st* stream) {
  return report_to_python([&] {
    Call call = read_call(direct_request(*options, names, arguments, tensors, kDLCUDA));
    const CurrentContext context(primary_context(tensors[0].device_id));
    launch(std::move(call), read_program(*program), context, stream);
  });
}

// Runs a pass on tensors in host memory, and waits for it. It touches no framework's streams,
// memory or random state.
JAXATTN_EXPORT Status jaxattn_cuda_run_from_host(const Options* options, const char* names,
                                                 int arguments, const DLTensor* tensors,
                                                 const DirectProgram* program, int ordinal) {
  return report_to_python([&] {
    const Request on_host = direct_request(*options, names, arguments, tensors, kDLCPU);
    const CurrentContext context(primary_context(ordinal));
    const RelaxedCapture relaxed;
    PrivateStream stream;
    Request on_device = on_host;
    for (Buffer& buffer : on_device.buffers) buffer.data = stream.upload(buffer);
    launch(read_call(on_device), read_program(*program), context, stream.get());
    for (size_t i = arguments; i < on_host.buffers.size(); ++i) {
      const auto memory = reinterpret_cast<DevicePointer>(on_device.buffers[i].data);
      driver().download(on_host.buffers[i].data, memory, on_host.buffers[i].bytes, stream.get());
    }
    driver().synchronize(stream.get());
  });
}

}  // namespace jaxattn::cuda
