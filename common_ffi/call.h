// Validates a call and turns it into the Params that the kernels read. A call comes from XLA or by
// the direct route, on which torch passes DLPack tensors without going through XLA.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common_ffi/params.h"

#define JAXATTN_EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxattn {

using Integers = std::vector<int64_t>;

struct Buffer {
  std::string_view name;
  char* data;
  size_t bytes;
  bool writable;
  Dtype dtype;
};

// _backends/direct.py declares the same structure.
struct Options {
  int64_t window_left, window_right;
  float scale, softcap;
  double dropout_rate;
  int64_t program_size = 0;  // On the direct route, the program's words follow this structure.
};

// A call as its caller describes it, before validation. "Stored formats" in docs/internals.md
// explains each field.
struct Request {
  std::vector<Buffer> buffers;
  Integers batch, sizes, layouts;
  Options options;
  Integers program = {};  // The score and mask functions, which only the CPU kernels read.
};

// A validated call: the kernels' parameters, and the buffers that they point into.
struct Call {
  Params params;
  std::vector<Buffer> buffers;
  Integers program = {};

  bool backward() const { return static_cast<bool>(params.out_grad); }
  // Returns null if the call has no such operand.
  const Buffer* buffer(std::string_view name) const;
};

// Throws std::invalid_argument unless every element that a kernel may touch lies in its buffer.
Call read_call(Request request);

// Returns one letter each for an operand's heads, rows and columns, as in AXES in operands.py, with
// '-' for an axis that it lacks. Scratch has no axes, and gives an empty string.
std::string_view operand_axes(std::string_view name);
// Whether the operand is a term of a score or mask function, or a term's gradient.
bool is_term(std::string_view name);
// Returns the size of the axis that a letter from operand_axes() stands for.
int64_t axis_extent(char axis, const Integers& sizes);

std::string_view dtype_name(Dtype dtype);
std::vector<std::string_view> split_words(std::string_view text);

template <class... Words>
[[noreturn]] void refuse(const Words&... words) {
  std::ostringstream message;
  (message << ... << words);
  throw std::invalid_argument(message.str());
}

template <class... Words>
void require(bool condition, const Words&... words) {
  if (!condition) refuse(words...);
}

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// _backends/direct.py turns these numbers into exceptions.
enum class Status : int { kOk, kInvalidArgument, kOutOfMemory, kFailed };

struct Outcome {
  Status status = Status::kOk;
  std::string message;
};

// Runs `body` and turns an exception into a status, because none may propagate into XLA or Python.
template <class Body>
Outcome outcome_of(Body body) {
  const std::string prefix = "jaxattn: ";
  try {
    body();
    return {};
  } catch (const std::invalid_argument& error) {
    return {Status::kInvalidArgument, prefix + error.what()};
  } catch (const std::bad_alloc&) {
    return {Status::kOutOfMemory, prefix + "out of host memory; use fewer threads or examples"};
  } catch (const OutOfMemory& error) {
    return {Status::kOutOfMemory, prefix + error.what()};
  } catch (const std::exception& error) {
    return {Status::kFailed, prefix + error.what()};
  }
}

}  // namespace jaxattn
