#include "common_ffi/xla_call.h"

namespace jaxattn {
namespace {

// Format 2 adds score and mask functions, and lse_grad.
constexpr int64_t kNewestFormat = 2;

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
      refuse(name, " has a dtype that no kernel takes");
  }
}

}  // namespace

Request xla_request(ffi::RemainingArgs args, ffi::RemainingRets results,
                    ffi::Dictionary attributes) {
  const auto version = attribute<int64_t>(attributes, "version");
  require(version >= 1 && version <= kNewestFormat, "this library reads calls of formats 1 to ",
          kNewestFormat, ", got ", version, "; upgrade jaxattn");
  const auto names = split_words(attribute<std::string_view>(attributes, "operands"));
  require(names.size() == args.size() + results.size(), "operands names ", names.size(),
          " buffers, got ", args.size() + results.size());
  const auto window = attribute<Integers>(attributes, "window");
  require(window.size() == 2, "window must have 2 entries, got ", window.size());

  Request request = {
      {},
      attribute<Integers>(attributes, "batch"),
      attribute<Integers>(attributes, "sizes"),
      attribute<Integers>(attributes, "layouts"),
      {window[0], window[1], attribute<float>(attributes, "scale"),
       attribute<float>(attributes, "softcap"), attribute<double>(attributes, "dropout_rate")}};
  if (version >= 2) request.program = attribute<Integers>(attributes, "program");
  for (size_t i = 0; i < names.size(); ++i) {
    const bool is_result = i >= args.size();
    const ffi::AnyBuffer buffer = is_result ? *results.get<ffi::AnyBuffer>(i - args.size()).value()
                                            : args.get<ffi::AnyBuffer>(i).value();
    request.buffers.push_back({names[i], static_cast<char*>(buffer.untyped_data()),
                               buffer.size_bytes(), is_result, dtype_of(buffer, names[i])});
  }
  return request;
}

}  // namespace jaxattn
