// The entry points of the cpu back end, for XLA and for the direct route. Both pick an instruction
// set and run the stages of a pass.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "common_ffi/direct_call.h"
#include "common_ffi/xla_call.h"
#include "cpu_ffi/kernels.h"
#include "cpu_ffi/parallel.h"
#include "cpu_ffi/read_programs.h"

namespace jaxattn::cpu {
namespace {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Returns the instruction sets that this processor runs, fastest first.
const std::vector<InstructionSet>& instruction_sets() {
  static const auto sets = [] {
    std::vector<InstructionSet> found;
#if defined(__x86_64__)
    // The AVX2 kernels also use F16C, which every processor with these two has.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", &kAvx512});
    }
    if (avx2) found.push_back({"avx2", &kAvx2});
#endif
#if defined(__aarch64__)
    found.push_back({"neon", &kNeon});
#else
    found.push_back({"portable", &kPortable});
#endif
    return found;
  }();
  return sets;
}

// An empty name means the fastest, so that a stored program runs on any processor.
const Kernels& kernels_named(std::string_view name) {
  for (const InstructionSet& set : instruction_sets()) {
    if (name.empty() || name == set.name) return *set.kernels;
  }
  throw std::invalid_argument("this processor has no instruction set '" + std::string(name) +
                              "'; export the program again, without JAXATTN_CPU_ISA");
}

using Allocation = std::unique_ptr<float, decltype(&std::free)>;

Allocation allocate(i64 floats) {
  constexpr size_t kAlignment = 64;
  void* memory =
      std::aligned_alloc(kAlignment, round_up<size_t>(sizeof(float) * floats + 1, kAlignment));
  if (!memory) throw std::bad_alloc();
  return {static_cast<float*>(memory), std::free};
}

// Waking a thread takes tens of microseconds, so each must have about that much to do.
int useful_threads(const Params& p, int64_t available) {
  constexpr double kProductsPerThread = 1e6;
  // Reading a key and its value from memory takes as long as multiplying them by this many queries.
  constexpr double kQueriesPerRead = 8;
  const double rows = 1.0 * p.heads * p.queries + kQueriesPerRead * p.key_heads;
  const double products = rows * p.examples * p.keys * (p.head_dim + p.value_dim + 32);
  return static_cast<int>(greater(1.0, lesser<double>(products / kProductsPerThread, available)));
}

// Page faults in a newly allocated result can take as long as the arithmetic. NumPy makes the same
// madvise call for its large arrays.
void prefer_huge_pages([[maybe_unused]] const Buffer& buffer) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 1 << 21;
  const auto start = reinterpret_cast<uintptr_t>(buffer.data);
  const uintptr_t first = round_up(start, kHugePage);
  const uintptr_t end = (start + buffer.bytes) / kHugePage * kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

template <class Pool>
void clear(Pool& pool, int threads, const Buffer& buffer) {
  constexpr size_t kPiece = 1 << 20;
  parallel_for(pool, threads, ceil_div(buffer.bytes, kPiece), [&](i64 begin, i64 end, int) {
    std::memset(buffer.data + begin * kPiece, 0,
                lesser<size_t>(end * kPiece, buffer.bytes) - begin * kPiece);
  });
}

template <class Pool>
void run(Pool& pool, int threads, const Params& params, const Stage& stage) {
  const int workers = static_cast<int>(lesser<i64>(threads, stage.tasks));
  const Allocation workspace = allocate(workers * stage.workspace_floats);
  parallel_for(pool, workers, stage.tasks, [&](i64 begin, i64 end, int worker) {
    stage.run(params, stage, begin, end, workspace.get() + worker * stage.workspace_floats);
  });
}

template <class Pool>
void run_pass(Pool& pool, Call call, std::string_view instruction_set) {
  Params& p = call.params;
  const Kernels& kernels = kernels_named(instruction_set);
  ProgramReader reader;
  p.programs = reader.read(call);
  const int threads = useful_threads(p, pool.num_threads());
  for (const Buffer& buffer : call.buffers) {
    if (buffer.writable) prefer_huge_pages(buffer);
  }
  if (!call.backward()) return run(pool, threads, p, kernels.forward(p, threads));

  if (bias_grad_is_summed(p)) clear(pool, threads, *call.buffer("bias_grad"));
  for (const Buffer& buffer : call.buffers) {
    if (buffer.writable && is_term(buffer.name)) clear(pool, threads, buffer);
  }
  p.key_parts = kernels.key_splits(p, threads);
  if (p.key_parts == 1) return run(pool, threads, p, kernels.backward(p));

  const Allocation partial_grads =
      allocate(i64{p.key_parts} * p.examples * p.heads * p.queries * p.head_dim);
  p.query_grad_parts.data = reinterpret_cast<char*>(partial_grads.get());
  std::vector<float> partial_term_grads(i64{p.key_parts - 1} * shared_term_grads(p, kMaxTermGrads) *
                                        p.examples * p.heads * (i64{p.queries} + p.keys));
  p.term_grad_parts.data = reinterpret_cast<char*>(partial_term_grads.data());
  run(pool, threads, p, kernels.backward(p));
  run(pool, threads, p, kernels.sum_splits(p));
}

ffi::Error attention(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                     ffi::Dictionary attributes) {
  return report_to_xla([&] {
    run_pass(pool, read_call(xla_request(args, results, attributes)),
             attribute<std::string_view>(attributes, "instruction_set"));
  });
}

}  // namespace

// The name of the index-th fastest instruction set of this processor, or null past the last.
JAXATTN_EXPORT const char* jaxattn_cpu_instruction_set(size_t index) {
  return index < instruction_sets().size() ? instruction_sets()[index].name.c_str() : nullptr;
}

JAXATTN_EXPORT Status jaxattn_cpu_launch(const char* instruction_set, const Options* options,
                                         const char* names, int arguments, const DLTensor* tensors,
                                         int threads, CallersPool::ParallelFor parallel_for) {
  return report_to_python([&] {
    CallersPool pool = {threads, parallel_for};
    run_pass(pool, read_call(direct_request(*options, names, arguments, tensors, kDLCPU)),
             instruction_set);
  });
}

JAXATTN_EXPORT XLA_FFI_Handler jaxattn_cpu;
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxattn_cpu, attention,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

}  // namespace jaxattn::cpu
