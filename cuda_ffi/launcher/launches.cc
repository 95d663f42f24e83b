#include "cuda_ffi/launcher/launches.h"

#include <algorithm>

namespace jaxattn::cuda {
namespace {

constexpr int64_t kMaxBlocks = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kMaxSharedBytes = 1 << 20;  // The GPU's own limit is the driver's to enforce.

// The same words as Specialisation.signature in plan.py.
std::string signature(const Call& call) {
  const Params& p = call.params;
  std::ostringstream text;
  text << (call.backward() ? "backward " : "forward ") << dtype_name(p.dtype) << ' ' << p.head_dim
       << ' ' << p.value_dim;
  if (p.bias) text << " bias:" << dtype_name(p.bias_dtype);
  if (p.mask) text << " mask";
  if (p.query_segments) text << " segments";
  if (p.seeds) text << " dropout";
  if (p.softcap != 0) text << " softcap";
  if (p.blocks) text << " blocks";
  constexpr std::string_view kKinds[] = {"head", "query", "key", "diagonal", "dense"};
  for (int slot = 0; slot < kMaxTerms; ++slot) {
    if (!p.terms[slot]) continue;
    text << ' ' << kKinds[static_cast<int>(p.term_kinds[slot])] << "_term" << slot << ':'
         << dtype_name(p.term_dtypes[slot]);
  }
  return text.str();
}

bool rows_are_aligned(const Tensor& tensor, int row_bytes) {
  i64 bits =
      reinterpret_cast<intptr_t>(tensor.data) | tensor.head_stride | tensor.row_stride | row_bytes;
  for (i64 stride : tensor.batch_stride) bits |= stride;
  return bits % 16 == 0;
}

void require_alignment(const Params& p) {
  const int width = byte_width(p.dtype);
  for (const Tensor* tensor : {&p.query, &p.key, &p.query_grad, &p.key_grad}) {
    require(rows_are_aligned(*tensor, p.head_dim * width),
            "queries and keys must be 16-byte aligned");
  }
  for (const Tensor* tensor : {&p.value, &p.out, &p.out_grad, &p.value_grad}) {
    require(rows_are_aligned(*tensor, p.value_dim * width),
            "values and outputs must be 16-byte aligned");
  }
}

// The size is a double because a caller's numbers could overflow an integer.
void require_scratch(const Call& call, std::string_view name, const Tensor& tensor, double bytes) {
  const Buffer* buffer = call.buffer(name);
  require(buffer && buffer->data == tensor.data && rows_are_aligned(tensor, 0) &&
              buffer->bytes >= bytes,
          name, " must be an aligned buffer of ", bytes, " bytes");
}

void fit_head_parts(Call& call, const Integers& tiling) {
  Params& p = call.params;
  p.head_parts = 1;
  if (!p.key_grad_parts) return;
  require(tiling.size() == 3 && tiling[0] >= 1 && p.heads / p.key_heads % tiling[0] == 0 &&
              tiling[1] >= 1 && tiling[1] <= kMaxThreads && tiling[2] >= 1,
          "head_tiling must be three positive numbers that fit the call");
  p.head_parts = static_cast<int>(tiling[0]);
  const double pairs = 1.0 * p.examples * p.key_heads, tiles = ceil_div<int64_t>(p.keys, tiling[1]);
  require_scratch(call, "key_grad_parts", p.key_grad_parts,
                  pairs * p.head_parts * tiles * tiling[2] * sizeof(float));
}

// The launch that finds the terms' gradients has a block for each head and each split of its keys.
void fit_term_grads(Call& call, const std::vector<Launch>& launches) {
  Params& p = call.params;
  const auto blocks_of = [&](std::string_view entry) {
    const auto found = std::find_if(launches.begin(), launches.end(),
                                    [&](const Launch& launch) { return launch.entry == entry; });
    return found == launches.end() ? 0 : static_cast<int>(found->blocks);
  };
  int wanted = 0, partial = 0;
  for (int slot = 0; slot < kMaxTermGrads; ++slot) {
    if (!p.term_grads[slot]) continue;
    ++wanted;
    partial += p.term_kinds[slot] == TermKind::kQuery || p.term_kinds[slot] == TermKind::kDiagonal;
  }
  const int splits = blocks_of("attention_term_grads") / (p.examples * p.heads);
  require((wanted == 0 || splits >= 1) && (partial == 0 || blocks_of("attention_term_sums") >= 1),
          "the call asks for the gradient of a term, but no launch computes it");
  p.term_grad_splits = greater(splits, 1);
  if (partial == 0) return;
  require_scratch(
      call, "term_grad_parts", p.term_grad_parts,
      1.0 * partial * p.examples * p.heads * splits * (p.queries + p.keys) * sizeof(float));
}

std::vector<Launch> read_launches(const std::vector<std::string_view>& entries,
                                  const Integers& launches) {
  require(!entries.empty() && launches.size() == 3 * entries.size(),
          "launches must have three numbers for each of ", entries.size(), " entries, got ",
          launches.size());
  std::vector<Launch> checked;
  int rounds = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    const int64_t blocks = launches[3 * i], threads = launches[3 * i + 1],
                  shared = launches[3 * i + 2];
    require(blocks >= 1 && blocks <= kMaxBlocks, "a launch must have 1 to ", kMaxBlocks,
            " blocks, got ", blocks);
    require(threads >= 32 && threads <= kMaxThreads && threads % 32 == 0,
            "a block must be whole warps and at most ", kMaxThreads, " threads, got ", threads);
    require(shared >= 0 && shared <= kMaxSharedBytes, "no GPU has ", shared,
            " bytes of shared memory");
    const int round = entries[i] == "attention_backward" ? rounds++ : 0;
    checked.push_back({std::string(entries[i]), static_cast<unsigned>(blocks),
                       static_cast<unsigned>(threads), static_cast<unsigned>(shared), round});
  }
  return checked;
}

}  // namespace

Program read_program(ffi::Dictionary attributes) {
  const auto optional = [&](std::string_view name, auto absent) {
    return attributes.contains(name) ? attribute<decltype(absent)>(attributes, name) : absent;
  };
  return {attribute<std::string_view>(attributes, "digest"),
          optional("image", std::string_view()),
          optional("checksum", int64_t{0}),
          attribute<std::string_view>(attributes, "signature"),
          attribute<bool>(attributes, "aligned"),
          read_launches(split_words(attribute<std::string_view>(attributes, "entries")),
                        attribute<Integers>(attributes, "launches")),
          optional("tiling", Integers()),
          optional("head_tiling", Integers())};
}

Program read_program(const DirectProgram& given) {
  const DirectKernels& kernels = *given.kernels;
  const auto entries = split_words(given.entries);
  const int64_t* numbers = given.numbers;
  return {kernels.digest,
          {kernels.image, kernels.image_bytes},
          kernels.checksum,
          kernels.signature,
          kernels.aligned,
          read_launches(entries, {numbers + 6, numbers + 6 + 3 * entries.size()}),
          {numbers, numbers + 3},
          {numbers + 3, numbers + 6}};
}

void fit_call_to_program(Call& call, const Program& program) {
  Params& p = call.params;
  const std::string needed = signature(call);
  require(program.signature == needed, "the kernels were compiled for '", program.signature,
          "', but the call is '", needed, "'");
  if (program.aligned) require_alignment(p);
  if (!call.backward()) return;

  const Integers& tiling = program.tiling;
  require(tiling.size() == 3 && tiling[0] >= 1 && tiling[0] <= p.keys && tiling[1] >= 1 &&
              tiling[1] <= kMaxThreads && tiling[2] >= 1,
          "tiling must be three positive numbers that fit the call");
  p.key_parts = static_cast<int>(tiling[0]);
  const double pairs = 1.0 * p.examples * p.heads, tiles = ceil_div<int64_t>(p.queries, tiling[1]);
  require_scratch(call, "row_terms", p.row_terms, pairs * tiles * tiling[1] * 16);
  require_scratch(call, "query_grad_parts", p.query_grad_parts,
                  pairs * p.key_parts * tiles * tiling[2] * sizeof(float));
  fit_head_parts(call, program.head_tiling);
  fit_term_grads(call, program.launches);
  p.rounds = 1;
  for (const Launch& launch : program.launches) p.rounds = greater(p.rounds, launch.round + 1);
  require(p.rounds == 1 || p.key_grad_parts, "a pass in rounds needs key_grad_parts");
  require(p.rounds <= p.keys / p.key_parts, p.rounds, " rounds are too many for this call");
}

}  // namespace jaxattn::cuda
