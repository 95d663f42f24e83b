#include "common_ffi/call.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

namespace jaxattn {
namespace {

// Sums of two positions, and of a position and a window, must not overflow.
constexpr int64_t kMaxLength = (1 << 30) - 1024;
constexpr int64_t kMaxWindow = int64_t{1} << 40;
constexpr int64_t kMaxPairs = (int64_t{1} << 31) - 1;

enum Use { kAbsent, kMayRead, kMustRead, kMayWrite, kMustWrite };
enum Elements { kLikeQuery, kFloating, kFloat32, kBool, kInt32 };
enum Columns { kAdjacent, kStrided };

// How each pass uses an operand. In `axes`, h and k are query and key heads, t and s are queries
// and keys, d and e are the head and value dims, m and n are mask blocks, and r is diagonals.
struct Operand {
  std::string_view name;
  Tensor Params::* field;
  Use forward, backward;
  Elements elements;
  std::string_view axes;
  Columns spacing = kAdjacent;
};

constexpr Operand kOperands[] = {
    {"query", &Params::query, kMustRead, kMustRead, kLikeQuery, "htd"},
    {"key", &Params::key, kMustRead, kMustRead, kLikeQuery, "ksd"},
    {"value", &Params::value, kMustRead, kMustRead, kLikeQuery, "kse"},
    {"bias", &Params::bias, kMayRead, kMayRead, kFloating, "hts", kStrided},
    {"mask", &Params::mask, kMayRead, kMayRead, kBool, "hts", kStrided},
    {"query_lengths", &Params::query_lengths, kMayRead, kMayRead, kInt32, "---"},
    {"key_lengths", &Params::key_lengths, kMayRead, kMayRead, kInt32, "---"},
    {"query_offset", &Params::query_offset, kMayRead, kMayRead, kInt32, "---"},
    {"query_segments", &Params::query_segments, kMayRead, kMayRead, kInt32, "-t-"},
    {"key_segments", &Params::key_segments, kMayRead, kMayRead, kInt32, "-s-"},
    {"seeds", &Params::seeds, kMayRead, kMayRead, kInt32, "h-2", kStrided},
    {"sinks", &Params::sinks, kMayRead, kMayRead, kFloat32, "h--"},
    {"out", &Params::out, kMustWrite, kMustRead, kLikeQuery, "hte"},
    {"stats", &Params::stats, kMustWrite, kMustRead, kFloat32, "ht2", kStrided},
    {"out_grad", &Params::out_grad, kAbsent, kMustRead, kLikeQuery, "hte"},
    {"query_grad", &Params::query_grad, kAbsent, kMustWrite, kLikeQuery, "htd"},
    {"key_grad", &Params::key_grad, kAbsent, kMustWrite, kLikeQuery, "ksd"},
    {"value_grad", &Params::value_grad, kAbsent, kMustWrite, kLikeQuery, "kse"},
    {"bias_grad", &Params::bias_grad, kAbsent, kMayWrite, kFloat32, "hts"},
    {"sink_grad", &Params::sink_grad, kAbsent, kMayWrite, kFloat32, "ht-"},
    {"lse_grad", &Params::lse_grad, kAbsent, kMayRead, kFloat32, "ht-"},
    {"blocks", &Params::blocks, kMayRead, kMayRead, kInt32, "hmn", kStrided},
    // The size of scratch depends on the tiling, so the back end that uses it checks it.
    {"term_grad_parts", &Params::term_grad_parts, kAbsent, kMayWrite, kFloat32, ""},
    {"row_terms", &Params::row_terms, kAbsent, kMayWrite, kFloat32, ""},
    {"query_grad_parts", &Params::query_grad_parts, kAbsent, kMayWrite, kFloat32, ""},
    {"key_grad_parts", &Params::key_grad_parts, kAbsent, kMayWrite, kFloat32, ""},
};

// A term of a score or mask function, or its gradient.
struct TermOperand {
  TermKind kind;
  std::string_view axes;
  int slot;
  bool is_grad;
};

// Returns null unless the name is like "key_term3" or "key_term3_grad".
const TermOperand* term_named(std::string_view name) {
  static const auto& terms = *[] {
    constexpr std::string_view kKinds[][2] = {
        {"head", "hs-"}, {"query", "ht-"}, {"key", "hs-"}, {"diagonal", "h-r"}, {"dense", "hts"}};
    auto* found = new std::map<std::string, TermOperand, std::less<>>;
    for (u8 kind = 0; kind < std::size(kKinds); ++kind) {
      for (int slot = 0; slot < kMaxTerms; ++slot) {
        const std::string term = std::string(kKinds[kind][0]) + "_term" + std::to_string(slot);
        (*found)[term] = {TermKind{kind}, kKinds[kind][1], slot, false};
        if (slot < kMaxTermGrads)
          (*found)[term + "_grad"] = {TermKind{kind}, kKinds[kind][1], slot, true};
      }
    }
    return found;
  }();
  const auto found = terms.find(name);
  return found == terms.end() ? nullptr : &found->second;
}

void check_dtype(const Buffer& buffer, Elements elements, Dtype query_dtype) {
  const auto actual = dtype_name(buffer.dtype);
  if (elements == kFloating) {
    return require(buffer.dtype <= Dtype::kFloat16, buffer.name, " must be floating, got ", actual);
  }
  const Dtype expected = elements == kLikeQuery ? query_dtype
                         : elements == kFloat32 ? Dtype::kFloat32
                         : elements == kBool    ? Dtype::kBool
                                                : Dtype::kInt32;
  require(buffer.dtype == expected, buffer.name, " must be ", dtype_name(expected), ", got ",
          actual);
}

int size_within(int64_t size, int64_t limit, std::string_view name) {
  require(size >= 1 && size <= limit, name, " must be from 1 to ", limit, ", got ", size);
  return static_cast<int>(size);
}

void read_sizes(const Integers& batch, const Integers& sizes, Params& p) {
  require(batch.size() <= kMaxBatchRank, "at most ", kMaxBatchRank, " batch axes, got ",
          batch.size());
  require(sizes.size() == 6, "sizes must have 6 entries, got ", sizes.size());
  p.queries = size_within(sizes[0], kMaxLength, "the query length");
  p.keys = size_within(sizes[1], kMaxLength, "the key length");
  p.heads = size_within(sizes[2], kMaxPairs, "the number of heads");
  p.key_heads = size_within(sizes[3], p.heads, "the number of key heads");
  p.head_dim = size_within(sizes[4], kMaxHeadDim, "the head dim");
  p.value_dim = size_within(sizes[5], kMaxHeadDim, "the value dim");
  require(p.heads % p.key_heads == 0, p.heads, " heads are not a multiple of ", p.key_heads,
          " key heads");
  p.examples = 1;
  for (size_t axis = 0; axis < kMaxBatchRank; ++axis) {
    const int64_t room = kMaxPairs / p.heads / p.examples;
    p.batch_shape[axis] = axis < batch.size() ? size_within(batch[axis], room, "a batch axis") : 1;
    p.examples *= p.batch_shape[axis];
  }
}

void read_options(const Options& options, Params& p) {
  p.window_left = clamp<i64>(options.window_left, -kMaxWindow, kMaxWindow);
  p.window_right = clamp<i64>(options.window_right, -kMaxWindow, kMaxWindow);
  p.scale = options.scale;
  p.softcap = options.softcap;
  const double rate = options.dropout_rate;
  require(rate >= 0 && rate <= 1, "dropout_rate must be from 0 to 1, got ", rate);
  require((rate > 0) == static_cast<bool>(p.seeds),
          "seeds and a dropout_rate above 0 must be given together");
  p.dropout_scale = rate < 1 ? static_cast<float>(1 / (1 - rate)) : 0.0f;
  p.dropout_threshold = static_cast<u32>(std::min(std::ldexp(rate, 32), 4294967295.0));
}

// `layout` is the offset, then the strides of the batch axes, heads, rows and columns, in elements.
Tensor read_tensor(const Operand& operand, const Buffer& buffer, const Request& request,
                   const int64_t* layout) {
  const auto name = operand.name;
  const auto extent_of = [&](int axis) {
    return operand.axes.empty() ? 1 : axis_extent(operand.axes[axis], request.sizes);
  };
  const int width = byte_width(buffer.dtype);
  const auto count = static_cast<int64_t>(buffer.bytes / width);
  int64_t last = *layout;
  require(last >= 0 && last < count, name, " starts outside its buffer of ", count, " elements");
  Tensor tensor = {};
  tensor.data = buffer.data + last * width;
  const auto next_stride = [&](int64_t extent) -> i64 {
    const int64_t stride = *++layout;
    if (extent == 1) return 0;
    require(stride >= 0 && stride <= (count - 1 - last) / (extent - 1), name,
            " reaches outside its buffer of ", count, " elements");
    last += stride * (extent - 1);
    return stride * width;
  };
  for (size_t axis = 0; axis < request.batch.size(); ++axis)
    tensor.batch_stride[axis] = next_stride(request.batch[axis]);
  tensor.head_stride = next_stride(extent_of(0));
  tensor.row_stride = next_stride(extent_of(1));
  tensor.column_stride = next_stride(extent_of(2));
  require(operand.spacing == kStrided || extent_of(2) == 1 || tensor.column_stride == width, name,
          " must have stride 1 on its last axis");
  return tensor;
}

// Requires a result to be large enough to hold every element once, with no axis broadcast.
void require_full_size(const Operand& operand, const Buffer& buffer, const Integers& sizes,
                       int examples) {
  size_t room = buffer.bytes / byte_width(buffer.dtype) / examples;
  for (const char axis : operand.axes) room /= axis_extent(axis, sizes);
  require(room >= 1, operand.name, " has too few elements for this call");
}

// Reads a term or its gradient, and sets its strides so that at(query, key) finds the element for
// that score, whatever the term's kind.
void read_term(const TermOperand& term, const Buffer& buffer, const Request& request,
               const int64_t* layout, Params& p) {
  const auto name = buffer.name;
  const Operand operand = {name, nullptr, kAbsent, kAbsent, kFloat32, term.axes, kStrided};
  require(term.is_grad == buffer.writable, name, " must be ",
          term.is_grad ? "a result" : "an argument");
  require(buffer.dtype == Dtype::kFloat32 || (!term.is_grad && buffer.dtype >= Dtype::kBool), name,
          " cannot be ", dtype_name(buffer.dtype));
  Tensor& tensor = term.is_grad ? p.term_grads[term.slot] : p.terms[term.slot];
  require(!tensor, name, " has the same slot as another term");
  tensor = read_tensor(operand, buffer, request, layout);
  if (term.axes == "hs-") std::swap(tensor.row_stride, tensor.column_stride);
  if (term.kind == TermKind::kDiagonal) {
    tensor.row_stride = -tensor.column_stride;
    tensor.data += (p.queries - 1) * tensor.column_stride;
  }
  if (!term.is_grad) {
    require(term.kind != TermKind::kHead || !tensor.column_stride, name, " must not vary by key");
    p.term_dtypes[term.slot] = buffer.dtype;
    p.term_kinds[term.slot] = term.kind;
    return;
  }
  require(p.out_grad && p.terms[term.slot] && p.term_kinds[term.slot] == term.kind, name,
          " needs its term and out_grad");
  require_full_size(operand, buffer, request.sizes, p.examples);
  const bool is_single = p.keys == 1 && (term.kind != TermKind::kDiagonal || p.queries == 1);
  require(term.kind == TermKind::kQuery || is_single || tensor.column_stride == sizeof(float), name,
          " must have stride 1 on its last axis");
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

std::string_view operand_axes(std::string_view name) {
  for (const Operand& operand : kOperands) {
    if (operand.name == name) return operand.axes;
  }
  if (const TermOperand* term = term_named(name)) return term->axes;
  refuse("there is no operand named ", name);
}

bool is_term(std::string_view name) { return term_named(name); }

int64_t axis_extent(char axis, const Integers& sizes) {
  if (axis == 'r') return sizes[0] + sizes[1] - 1;
  if (axis == 'm' || axis == 'n') return ceil_div<int64_t>(sizes[axis == 'n'], kMaskBlock);
  const size_t index = std::string_view("tshkde").find(axis);
  return index < sizes.size() ? sizes[index] : axis == '2' ? 2 : 1;
}

Call read_call(Request request) {
  Call call = {{}, std::move(request.buffers), std::move(request.program)};
  Params& p = call.params;
  const size_t layout_size = request.batch.size() + 4;
  require(request.layouts.size() == call.buffers.size() * layout_size, "layouts must have ",
          call.buffers.size() * layout_size, " entries, got ", request.layouts.size());
  read_sizes(request.batch, request.sizes, p);
  require(call.buffer("query"), "query is missing");
  check_dtype(*call.buffer("query"), kFloating, {});
  p.dtype = call.buffer("query")->dtype;
  p.key_parts = 1;

  const bool backward = call.buffer("out_grad");
  size_t known = 0;
  for (const Operand& operand : kOperands) {
    const Use use = backward ? operand.backward : operand.forward;
    const Buffer* buffer = call.buffer(operand.name);
    require(buffer || (use != kMustRead && use != kMustWrite), operand.name, " is missing");
    if (!buffer || use == kAbsent) continue;
    const bool written = use == kMayWrite || use == kMustWrite;
    require(written == buffer->writable, operand.name, " must be ",
            written ? "a result" : "an argument");
    check_dtype(*buffer, operand.elements, p.dtype);
    const int64_t* layout = &request.layouts[(buffer - call.buffers.data()) * layout_size];
    p.*operand.field = read_tensor(operand, *buffer, request, layout);
    if (use == kMustWrite) require_full_size(operand, *buffer, request.sizes, p.examples);
    if (operand.name == "bias") p.bias_dtype = buffer->dtype;
    ++known;
  }
  for (size_t i = 0; i < call.buffers.size() && known < call.buffers.size(); ++i) {
    if (const TermOperand* term = term_named(call.buffers[i].name)) {
      read_term(*term, call.buffers[i], request, &request.layouts[i * layout_size], p);
      ++known;
    }
  }
  require(known == call.buffers.size(),
          "an operand is unknown, is given twice, or belongs to the other pass");
  require(!p.query_segments == !p.key_segments,
          "query_segments and key_segments must be given together");
  require(p.bias || !p.bias_grad, "bias_grad needs bias");
  require(p.sinks || !p.sink_grad, "sink_grad needs sinks");
  read_options(request.options, p);
  return call;
}

}  // namespace jaxattn
