// Turns an XLA custom call into a checked parameter block. docs/internals.md gives the format.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common_ffi/params.h"
#include "xla/ffi/api/ffi.h"

#define JAXATTN_EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxattn {

namespace ffi = xla::ffi;

using Integers = ffi::Span<const int64_t>;

struct Buffer {
  std::string_view name;
  char* data;
  size_t bytes;
  bool writable;
};

struct Call {
  Params params;
  std::vector<Buffer> buffers;

  bool backward() const { return static_cast<bool>(params.out_grad); }
  // Null if the call has no such operand.
  const Buffer* buffer(std::string_view name) const;
};

// Throws std::invalid_argument unless every element that a kernel may touch lies in its buffer.
Call read_call(ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Dictionary attributes);

std::string_view dtype_name(Dtype dtype);
std::vector<std::string_view> split_words(std::string_view text);

template <class... Words>
void require(bool condition, const Words&... words) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << words);
  throw std::invalid_argument(message.str());
}

template <class T>
T attribute(ffi::Dictionary attributes, std::string_view name) {
  auto value = attributes.get<T>(name);
  require(value.has_value(), "attribute '", name, "' is missing or has the wrong type");
  return *value;
}

// No exception may cross into XLA.
template <class Body>
ffi::Error report_errors(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxattn: ") + error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxattn: out of host memory");
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxattn: ") + error.what());
  }
}

}  // namespace jaxattn
