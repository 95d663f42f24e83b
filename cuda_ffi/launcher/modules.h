// Loads and launches a program's kernels. XLA and the direct route share the loaded modules.
#pragma once

#include "cuda_ffi/launcher/driver.h"
#include "cuda_ffi/launcher/launches.h"

namespace jaxattn::cuda {

// Makes a context current for a scope, whichever one the thread had.
class CurrentContext {
 public:
  explicit CurrentContext(CUctx_st* context) {
    driver().context_id(context, &id_);
    driver().push_context(context);
  }
  CurrentContext(const CurrentContext&) = delete;
  ~CurrentContext() {
    CUctx_st* popped = nullptr;
    driver().pop_context.unchecked(&popped);
  }

  // Unlike the context's address, its id is never reused for another context.
  unsigned long long id() const { return id_; }

 private:
  unsigned long long id_ = 0;
};

// Returns the function of each launch. A context loads a module only once.
std::vector<CUfunc_st*> load(const Program& program, const CurrentContext& context);

// Enqueues the program's launches, and does not wait for them.
void launch(Call call, const Program& program, const CurrentContext& context, CUstream_st* stream);

}  // namespace jaxattn::cuda
