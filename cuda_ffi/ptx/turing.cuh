// The instructions of sm80 that Turing (sm75) lacks, built from those that it has. Both PTX headers
// include this file, so the emulator runs the same code as the GPU.
#pragma once

namespace jaxattn::ptx {

// The copy goes through registers, and has finished when this returns.
JAXATTN_INLINE void copy_async(u32 to, const char* from, bool should_read) {
  struct alignas(16) Bytes {
    u32 word[4];
  } bytes = {};
  load_global_if(should_read, bytes.word, from);
  store_shared(to, bytes);
}

JAXATTN_INLINE void copy_word_async(u32 to, const char* from) {
  store_shared(to, load_global<u32>(from));
}

JAXATTN_INLINE void wait_for_copies() {}

template <Dtype kType>
JAXATTN_INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  static_assert(kType == Dtype::kFloat16, "Turing's tensor cores take only float16");
  mma_m16n8k8(c, a[0], a[1], b0);
  mma_m16n8k8(c, a[2], a[3], b1);
}

template <Dtype kType>
JAXATTN_INLINE u32 pack_pair(float low, float high) {
  static_assert(kType == Dtype::kFloat16);
  return float_to_float16(low) | u32{float_to_float16(high)} << 16;
}

}  // namespace jaxattn::ptx
