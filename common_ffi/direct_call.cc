#include "common_ffi/direct_call.h"

#include <algorithm>

namespace jaxattn {
namespace {

struct NamedTensor {
  std::string_view name, axes;
  const DLTensor& tensor;

  bool is_scratch() const { return axes.empty(); }

  // Scratch has no batch axes, and a broadcast axis has stride 0.
  int64_t extent(int axis) const { return is_scratch() ? 1 : tensor.shape[axis]; }
  int64_t stride(int axis) const { return extent(axis) == 1 ? 0 : tensor.strides[axis]; }

  void require_extent(int axis, int64_t full) const {
    require(extent(axis) == 1 || extent(axis) == full, name, " must have size 1 or ", full,
            " on axis ", axis, ", got ", extent(axis));
  }
};

Dtype dtype_of(const DLTensor& tensor, std::string_view name) {
  const auto is = [&](DLTypeCode code, int bits) {
    return tensor.type_code == code && tensor.type_bits == bits && tensor.type_lanes == 1;
  };
  if (is(kDLFloat, 32)) return Dtype::kFloat32;
  if (is(kDLBfloat, 16)) return Dtype::kBfloat16;
  if (is(kDLFloat, 16)) return Dtype::kFloat16;
  if (is(kDLBool, 8)) return Dtype::kBool;
  if (is(kDLInt, 32)) return Dtype::kInt32;
  refuse(name, " has a dtype that no kernel takes");
}

// Returns the memory from the tensor's first element to its last.
Buffer buffer_of(const DLTensor& tensor, std::string_view name, bool writable) {
  const Dtype dtype = dtype_of(tensor, name);
  require(tensor.data && (tensor.strides || tensor.ndim == 0), name, " has no memory");
  size_t last = 0;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    require(tensor.shape[axis] >= 1 && tensor.strides[axis] >= 0, name,
            " must not be empty or have a negative stride");
    last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return {name, static_cast<char*>(tensor.data) + tensor.byte_offset,
          (last + 1) * byte_width(dtype), writable, dtype};
}

// Merges adjacent batch axes wherever every operand's strides allow it, and puts the merged sizes
// in `batch`. Returns, for each merged axis, the original axis whose strides it uses.
std::vector<int> merge_batch_axes(const std::vector<NamedTensor>& operands, int rank,
                                  Integers& batch) {
  std::vector<int> axes;
  for (int axis = 0; axis < rank; ++axis) {
    int64_t extent = 1;
    for (const NamedTensor& x : operands) extent = std::max(extent, x.extent(axis));
    for (const NamedTensor& x : operands) x.require_extent(axis, extent);
    if (extent == 1) continue;
    const auto continues_last_axis = [&](const NamedTensor& x) {
      return x.stride(axes.back()) == x.stride(axis) * extent;
    };
    if (!axes.empty() && std::all_of(operands.begin(), operands.end(), continues_last_axis)) {
      batch.back() *= extent;
      axes.back() = axis;
    } else {
      batch.push_back(extent);
      axes.push_back(axis);
    }
  }
  require(axes.size() <= kMaxBatchRank, "the fused kernels take at most ", kMaxBatchRank,
          " batch axes that are broadcast differently, got ", axes.size(),
          "; use implementation='xla'");
  return axes;
}

}  // namespace

Request direct_request(const Options& options, std::string_view names, int arguments,
                       const DLTensor* tensors, DLDeviceType device_type) {
  const auto words = split_words(names);
  const auto find = [&](std::string_view name) -> const DLTensor& {
    const auto found = std::find(words.begin(), words.end(), name);
    require(found != words.end(), name, " is missing");
    return tensors[found - words.begin()];
  };
  const DLTensor &query = find("query"), &value = find("value");
  const int rank = query.ndim - 3;
  require(rank >= 0, "query must have at least 3 axes, got ", query.ndim);

  const auto* program = reinterpret_cast<const int64_t*>(&options + 1);
  Request request = {{}, {}, {}, {}, options, {program, program + options.program_size}};
  std::vector<NamedTensor> operands;
  operands.reserve(words.size());
  request.buffers.reserve(words.size());
  request.layouts.reserve(words.size() * (rank + 4));
  for (size_t i = 0; i < words.size(); ++i) {
    const DLTensor& tensor = tensors[i];
    const auto axes = operand_axes(words[i]);
    const auto ndim = axes.empty() ? 1 : rank + 3 - std::count(axes.begin(), axes.end(), '-');
    require(tensor.ndim == ndim, words[i], " must have ", ndim, " axes, got ", tensor.ndim);
    require(tensor.device_type == device_type && tensor.device_id == query.device_id, words[i],
            " is on the wrong device");
    request.buffers.push_back(buffer_of(tensor, words[i], static_cast<int>(i) >= arguments));
    operands.push_back({words[i], axes, tensor});
  }

  const int64_t *q = query.shape + rank, *v = value.shape + rank;
  request.sizes = {q[1], v[1], q[0], v[0], q[2], v[2]};
  const auto batch_axes = merge_batch_axes(operands, rank, request.batch);
  for (const NamedTensor& x : operands) {
    request.layouts.push_back(0);
    for (const int axis : batch_axes) request.layouts.push_back(x.stride(axis));
    int axis = rank;
    for (const char letter : x.is_scratch() ? "---" : x.axes) {
      if (letter != '-') x.require_extent(axis, axis_extent(letter, request.sizes));
      request.layouts.push_back(letter == '-' ? 0 : x.stride(axis++));
    }
  }
  return request;
}

std::string& last_error() {
  thread_local std::string message;
  return message;
}

// Describes Python objects with `describe`, which is dltensor_from_py_object_no_sync of DLPack's C
// exchange interface. The caller holds the GIL, and a failure leaves a Python exception set.
JAXATTN_EXPORT void jaxattn_describe(int (*describe)(void*, DLTensor*), void* const* objects,
                                     int count, DLTensor* tensors) {
  for (int i = 0; i < count; ++i) {
    if (describe(objects[i], &tensors[i])) return;
  }
}

JAXATTN_EXPORT const char* jaxattn_last_error() { return last_error().c_str(); }

}  // namespace jaxattn
