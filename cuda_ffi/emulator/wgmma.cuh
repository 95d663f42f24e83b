// The emulator's version of ptx/wgmma.cuh, which documents each operation. ptx.cuh includes this
// file.
#pragma once

#include "cuda_ffi/emulator/instructions.h"

namespace jaxattn::ptx {

using emulator::fence_async_proxy;
using emulator::store_matrices;
using emulator::wgmma_commit;

template <class... Registers>
JAXATTN_INLINE void wgmma_fence(Registers&... registers) {
  (emulator::pin(registers, sizeof(registers)), ...);
  emulator::wgmma_fence();
}

template <int kPending, class... Sums>
JAXATTN_INLINE void wgmma_wait(Sums&... sums) {
  (emulator::pin(sums, sizeof(sums)), ...);
  emulator::wgmma_wait(kPending);
}

template <Dtype kType, int kBlocks, Major kA, Major kB>
JAXATTN_INLINE void wgmma(float (&c)[kBlocks][4], Descriptor<kA> a, Descriptor<kB> b,
                          bool accumulate) {
  emulator::wgmma({kType, 8 * kBlocks, {a.bits(), kA}, {b.bits(), kB}, accumulate}, c[0], nullptr);
}

template <Dtype kType, int kBlocks, Major kB>
JAXATTN_INLINE void wgmma(float (&c)[kBlocks][4], const u32 (&a)[4], Descriptor<kB> b,
                          bool accumulate) {
  emulator::wgmma({kType, 8 * kBlocks, {}, {b.bits(), kB}, accumulate}, c[0], a);
}

}  // namespace jaxattn::ptx
