#include "common_ffi/call.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace jaxattn {
namespace {

constexpr int64_t kFormatVersion = 1;
// Sums of two positions, and of a position and a window, must not overflow.
constexpr int64_t kMaxLength = (1 << 30) - 1024;
constexpr int64_t kMaxWindow = int64_t{1} << 40;
constexpr int64_t kMaxPairs = (int64_t{1} << 31) - 1;

enum class Use { kAbsent, kMayRead, kMustRead, kMayWrite, kMustWrite };
enum class Columns { kAdjacent, kStrided };

struct Operand {
  std::string_view name;
  Tensor Params::* field;
  Use use;
  std::optional<Dtype> dtype;  // None: any floating type.
  int64_t heads, rows, columns;
  Columns spacing = Columns::kAdjacent;

  bool written() const { return use == Use::kMayWrite || use == Use::kMustWrite; }
  bool required() const { return use == Use::kMustRead || use == Use::kMustWrite; }
};

std::vector<Operand> operands_of(const Params& p, bool backward) {
  const Use saved = backward ? Use::kMustRead : Use::kMustWrite;
  const Use gradient = backward ? Use::kMustWrite : Use::kAbsent;
  const Use extra = backward ? Use::kMayWrite : Use::kAbsent;
  const Dtype f32 = Dtype::kFloat32, s32 = Dtype::kInt32;
  const int h = p.heads, k = p.key_heads, t = p.queries, s = p.keys;
  const int d = p.head_dim, e = p.value_dim;
  return {
      {"query", &Params::query, Use::kMustRead, p.dtype, h, t, d},
      {"key", &Params::key, Use::kMustRead, p.dtype, k, s, d},
      {"value", &Params::value, Use::kMustRead, p.dtype, k, s, e},
      {"bias", &Params::bias, Use::kMayRead, std::nullopt, h, t, s, Columns::kStrided},
      {"mask", &Params::mask, Use::kMayRead, Dtype::kBool, h, t, s, Columns::kStrided},
      {"query_lengths", &Params::query_lengths, Use::kMayRead, s32, 1, 1, 1},
      {"key_lengths", &Params::key_lengths, Use::kMayRead, s32, 1, 1, 1},
      {"query_offset", &Params::query_offset, Use::kMayRead, s32, 1, 1, 1},
      {"query_segments", &Params::query_segments, Use::kMayRead, s32, 1, t, 1},
      {"key_segments", &Params::key_segments, Use::kMayRead, s32, 1, s, 1},
      {"seeds", &Params::seeds, Use::kMayRead, s32, h, 1, 2, Columns::kStrided},
      {"sinks", &Params::sinks, Use::kMayRead, f32, h, 1, 1},
      {"out", &Params::out, saved, p.dtype, h, t, e},
      {"stats", &Params::stats, saved, f32, h, t, 2, Columns::kStrided},
      {"out_grad", &Params::out_grad, backward ? Use::kMustRead : Use::kAbsent, p.dtype, h, t, e},
      {"query_grad", &Params::query_grad, gradient, p.dtype, h, t, d},
      {"key_grad", &Params::key_grad, gradient, p.dtype, k, s, d},
      {"value_grad", &Params::value_grad, gradient, p.dtype, k, s, e},
      {"bias_grad", &Params::bias_grad, extra, f32, h, t, s},
      {"sink_grad", &Params::sink_grad, extra, f32, h, t, 1},
      // Their sizes depend on the tiling, so the back end that uses them checks them.
      {"row_terms", &Params::row_terms, extra, f32, 1, 1, 1},
      {"query_grad_parts", &Params::query_grad_parts, extra, f32, 1, 1, 1},
      {"key_grad_parts", &Params::key_grad_parts, extra, f32, 1, 1, 1},
  };
}

Dtype dtype_of(const ffi::AnyBuffer& buffer, std::string_view name) {
  switch (buffer.element_type()) {
    case ffi::F32:
      return Dtype::kFloat32;
    case ffi::BF16:
      return Dtype::kBfloat16;
    case ffi::F16:
      return Dtype::kFloat16;
    case ffi::PRED:
      return Dtype::kBool;
    case ffi::S32:
      return Dtype::kInt32;

    default:
      throw std::invalid_argument(std::string(name) + " has a dtype that no kernel takes");
  }
}

Dtype floating_dtype_of(const ffi::AnyBuffer& buffer, std::string_view name) {
  const Dtype dtype = dtype_of(buffer, name);
  require(dtype <= Dtype::kFloat16, name, " must be floating, got ", dtype_name(dtype));
  return dtype;
}

int size_within(int64_t size, int64_t limit, std::string_view name) {
  require(size >= 1 && size <= limit, name, " must be from 1 to ", limit, ", got ", size);
  return static_cast<int>(size);
}

void read_sizes(Integers batch, Integers sizes, Params& p) {
  require(batch.size() <= kMaxBatchRank, "at most ", kMaxBatchRank, " batch axes, got ",
          batch.size());
  require(sizes.size() == 6, "sizes must have 6 entries, got ", sizes.size());
  p.queries = size_within(sizes[0], kMaxLength, "the query length");
  p.keys = size_within(sizes[1], kMaxLength, "the key length");
  p.heads = size_within(sizes[2], kMaxPairs, "the number of heads");
  p.key_heads = size_within(sizes[3], p.heads, "the number of key heads");
  p.head_dim = size_within(sizes[4], kMaxHeadDim, "the head dim");
  p.value_dim = size_within(sizes[5], kMaxHeadDim, "the value dim");
  require(p.heads % p.key_heads == 0, p.heads, " heads are no multiple of ", p.key_heads,
          " key heads");
  p.examples = 1;
  for (size_t axis = 0; axis < kMaxBatchRank; ++axis) {
    const int64_t room = kMaxPairs / p.heads / p.examples;
    p.batch_shape[axis] = axis < batch.size() ? size_within(batch[axis], room, "a batch axis") : 1;
    p.examples *= p.batch_shape[axis];
  }
}

void read_options(ffi::Dictionary attributes, Params& p) {
  const auto window = attribute<Integers>(attributes, "window");
  require(window.size() == 2, "window must have 2 entries, got ", window.size());
  p.window_left = clamp<i64>(window[0], -kMaxWindow, kMaxWindow);
  p.window_right = clamp<i64>(window[1], -kMaxWindow, kMaxWindow);
  p.scale = attribute<float>(attributes, "scale");
  p.softcap = attribute<float>(attributes, "softcap");
  const double rate = attribute<double>(attributes, "dropout_rate");
  require(rate >= 0 && rate <= 1, "dropout_rate must be from 0 to 1, got ", rate);
  require((rate > 0) == static_cast<bool>(p.seeds), "seeds and a dropout_rate above 0 go together");
  p.dropout_scale = rate < 1 ? static_cast<float>(1 / (1 - rate)) : 0.0f;
  p.dropout_threshold = static_cast<u32>(std::min(std::ldexp(rate, 32), 4294967295.0));
}

// `layout` is the offset, then the strides of the batch axes, heads, rows and columns, in elements.
Tensor read_tensor(const Operand& operand, const ffi::AnyBuffer& buffer, Integers batch,
                   const int64_t* layout) {
  const auto name = operand.name;
  const Dtype dtype = operand.dtype ? dtype_of(buffer, name) : floating_dtype_of(buffer, name);
  const Dtype expected = operand.dtype.value_or(dtype);
  require(dtype == expected, name, " must be ", dtype_name(expected), ", got ", dtype_name(dtype));

  const auto count = static_cast<int64_t>(buffer.element_count());
  const int width = byte_width(dtype);
  int64_t last = *layout;
  require(last >= 0 && last < count, name, " starts outside its buffer of ", count, " elements");
  Tensor tensor = {};
  tensor.data = static_cast<char*>(buffer.untyped_data()) + last * width;
  const auto next_stride = [&](int64_t extent) -> i64 {
    const int64_t stride = *++layout;
    if (extent == 1) return 0;
    require(stride >= 0 && stride <= (count - 1 - last) / (extent - 1), name,
            " reaches outside its buffer of ", count, " elements");
    last += stride * (extent - 1);
    return stride * width;
  };
  for (size_t axis = 0; axis < batch.size(); ++axis)
    tensor.batch_stride[axis] = next_stride(batch[axis]);
  tensor.head_stride = next_stride(operand.heads);
  tensor.row_stride = next_stride(operand.rows);
  tensor.column_stride = next_stride(operand.columns);
  require(
      operand.spacing == Columns::kStrided || operand.columns == 1 || tensor.column_stride == width,
      name, " must have stride 1 on its last axis");
  return tensor;
}

}  // namespace

std::string_view dtype_name(Dtype dtype) {
  constexpr std::string_view kNames[] = {"float32", "bfloat16", "float16", "bool", "int32"};
  return kNames[static_cast<int>(dtype)];
}

std::vector<std::string_view> split_words(std::string_view text) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    words.push_back(text.substr(0, text.find(' ')));
    text.remove_prefix(std::min(words.back().size() + 1, text.size()));
  }
  return words;
}

const Buffer* Call::buffer(std::string_view name) const {
  for (const Buffer& candidate : buffers) {
    if (candidate.name == name) return &candidate;
  }
  return nullptr;
}

Call read_call(ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Dictionary attributes) {
  const auto version = attribute<int64_t>(attributes, "version");
  require(version == kFormatVersion, "this library reads calls of format ", kFormatVersion,
          ", got ", version, "; upgrade jaxattn");
  const auto names = split_words(attribute<std::string_view>(attributes, "operands"));
  const auto batch = attribute<Integers>(attributes, "batch");
  const auto layouts = attribute<Integers>(attributes, "layouts");
  const size_t layout_size = batch.size() + 4;
  require(names.size() == args.size() + results.size(), "operands names ", names.size(),
          " buffers, got ", args.size() + results.size());
  require(layouts.size() == names.size() * layout_size, "layouts must have ",
          names.size() * layout_size, " entries, got ", layouts.size());

  const auto position = [&](std::string_view name) -> size_t {
    return std::find(names.begin(), names.end(), name) - names.begin();
  };
  const auto buffer_at = [&](size_t i) {
    return i < args.size() ? args.get<ffi::AnyBuffer>(i).value()
                           : *results.get<ffi::AnyBuffer>(i - args.size()).value();
  };

  Call call = {};
  Params& p = call.params;
  read_sizes(batch, attribute<Integers>(attributes, "sizes"), p);
  require(position("query") < names.size(), "query is missing");
  p.dtype = floating_dtype_of(buffer_at(position("query")), "query");
  p.key_parts = 1;

  for (const Operand& operand : operands_of(p, position("out_grad") < names.size())) {
    const size_t i = position(operand.name);
    require(i < names.size() || !operand.required(), operand.name, " is missing");
    if (i == names.size() || operand.use == Use::kAbsent) continue;
    require(operand.written() == (i >= args.size()), operand.name, " must be ",
            operand.written() ? "a result" : "an argument");
    const ffi::AnyBuffer buffer = buffer_at(i);
    p.*operand.field = read_tensor(operand, buffer, batch, layouts.begin() + i * layout_size);
    if (operand.use == Use::kMustWrite) {
      const size_t per_example = buffer.element_count() / p.examples;
      require(per_example / operand.heads / operand.rows >= static_cast<size_t>(operand.columns),
              operand.name, " has too few elements for this call");
    }
    if (operand.name == "bias") p.bias_dtype = dtype_of(buffer, operand.name);
    call.buffers.push_back({operand.name, static_cast<char*>(buffer.untyped_data()),
                            buffer.size_bytes(), operand.written()});
  }
  require(call.buffers.size() == names.size(),
          "an operand is unknown, repeated or of the other pass");
  require(!p.query_segments == !p.key_segments, "query_segments and key_segments go together");
  require(p.bias || !p.bias_grad, "bias_grad needs bias");
  require(p.sinks || !p.sink_grad, "sink_grad needs sinks");
  read_options(attributes, p);
  return call;
}

}  // namespace jaxattn
