// Reads a request from DLPack tensors, for callers that do not go through XLA.
#pragma once

#include "common_ffi/call.h"

namespace jaxattn {

// The layout and the numbers of DLPack's DLTensor, which are the same in all its versions.
enum DLDeviceType : int32_t { kDLCPU = 1, kDLCUDA = 2 };
enum DLTypeCode : uint8_t { kDLInt = 0, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 };

struct DLTensor {
  void* data;
  DLDeviceType device_type;
  int32_t device_id;
  int32_t ndim;
  DLTypeCode type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;  // In elements.
  uint64_t byte_offset;
};

// `names` lists the tensors, separated by spaces. The first `arguments` of them are inputs, and the
// rest are results. Each tensor has the same number of batch axes and then its own, with heads
// before rows. An axis of size 1 is broadcast. All the tensors must be on one device of the given
// type.
Request direct_request(const Options& options, std::string_view names, int arguments,
                       const DLTensor* tensors, DLDeviceType device_type);

// The message of this thread's last failure, which Python reads through jaxattn_last_error.
std::string& last_error();

template <class Body>
Status report_to_python(Body body) {
  const Outcome outcome = outcome_of(body);
  if (outcome.status != Status::kOk) last_error() = outcome.message;
  return outcome.status;
}

}  // namespace jaxattn
