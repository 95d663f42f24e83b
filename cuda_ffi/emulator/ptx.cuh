// The emulator's version of ptx/ptx.cuh, which documents each operation.
#pragma once

#include "common_ffi/float16.h"
#include "cuda_ffi/emulator/instructions.h"

#define JAXATTN_KERNEL(name, threads) extern "C" void name(const jaxattn::Params& p)
#define JAXATTN_UNROLL
#define JAXATTN_NO_UNROLL

namespace jaxattn::ptx {

using emulator::any_lane;
using emulator::block_index;
using emulator::shuffle_xor;
using emulator::thread_index;

// A shuffle, as on a GPU, so that a call from divergent code is an error here too.
inline u32 warp_uniform(u32 x) { return bit_cast<u32>(shuffle_xor(bit_cast<float>(x), 0)); }

JAXATTN_INLINE void sync_block(int line = __builtin_LINE()) { emulator::barrier(line); }

// These three only influence the GPU's compiler, and so do nothing here.
inline bool opaque_true() { return true; }
inline int prevent_hoisting(int x) { return x; }

template <class T>
JAXATTN_INLINE T opaque(T x) {
  return x;
}

template <class T>
JAXATTN_INLINE T load_global(const char* from) {
  T value;
  emulator::load_global(&value, from, sizeof(T));
  return value;
}

template <class T>
JAXATTN_INLINE void store_global(char* to, T value) {
  emulator::store_global(to, &value, sizeof(T));
}

inline u32 shared_address(u32 offset) { return emulator::kSharedBase + offset; }

template <class T>
JAXATTN_INLINE T load_shared(u32 from) {
  T value;
  emulator::load_shared(&value, from, sizeof(T));
  return value;
}

template <class T>
JAXATTN_INLINE void store_shared(u32 to, T value) {
  emulator::store_shared(to, &value, sizeof(T));
}

JAXATTN_INLINE void load_matrices(u32 (&to)[4], u32 row) {
  emulator::load_matrices(to, row, false);
}

JAXATTN_INLINE void load_matrices_transposed(u32 (&to)[4], u32 row) {
  emulator::load_matrices(to, row, true);
}

// Operations that would discard a NaN's payload call this first, to catch the use of an accumulator
// that is in flight.
JAXATTN_INLINE float not_in_flight(float x) {
  if (x != x) emulator::check_arrived(bit_cast<u32>(x));
  return x;
}

inline float float16_to_float(u16 bits) { return from_float16<float, u32>(bits); }

// Imitates the error of an approximate instruction: it changes a result by up to `ulps`, as a fixed
// function of its value.
inline float with_error(float exact, u32 ulps) {
  const u32 bits = bit_cast<u32>(exact), exponent = bits >> 23 & 0xffu;
  if (exponent == 0) return 0.0f;
  if (exponent == 0xffu || exact == 1.0f) return exact;
  return bit_cast<float>(bits + (bits * 0x9e3779b1u >> 16) % (2 * ulps + 1) - ulps);
}

inline float exp2(float x) { return with_error(__builtin_exp2f(not_in_flight(x)), 2); }
inline float reciprocal(float x) { return with_error(1.0f / x, 1); }
inline int lowest_bit(u32 x) { return __builtin_ffs(x) - 1; }
inline int bit_length(u32 x) { return x ? 32 - __builtin_clz(x) : 0; }
inline float log2(float x) { return __builtin_log2f(x); }
inline float exp(float x) { return with_error(__builtin_expf(x), 2); }
inline float log(float x) { return with_error(__builtin_logf(x), 1); }
inline float log1p(float x) { return with_error(__builtin_log1pf(x), 1); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float max(float a, float b) { return __builtin_fmaxf(not_in_flight(a), not_in_flight(b)); }

#ifdef JAXATTN_TURING

using emulator::mma_m16n8k8;

inline void load_global_if(bool condition, u32 (&to)[4], const char* from) {
  if (condition) emulator::load_global(to, from, sizeof(to));
}

inline u16 float_to_float16(float x) { return to_float16<u32>(x); }

#else

using emulator::wait_for_copies;

JAXATTN_INLINE void copy_async(u32 to, const char* from, bool should_read) {
  emulator::copy_async(to, from, 16, should_read);
}

JAXATTN_INLINE void copy_word_async(u32 to, const char* from) {
  emulator::copy_async(to, from, 4, true);
}

template <Dtype kType>
JAXATTN_INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  emulator::mma(kType, c, a, b0, b1);
}

template <Dtype kType>
inline u32 pack_pair(float low, float high) {
  low = not_in_flight(low), high = not_in_flight(high);
  if constexpr (kType == Dtype::kBfloat16)
    return to_bfloat16<u32>(low) | to_bfloat16<u32>(high) << 16;
  else
    return to_float16<u32>(low) | to_float16<u32>(high) << 16;
}

#endif

}  // namespace jaxattn::ptx

#ifdef JAXATTN_TURING
#include "cuda_ffi/ptx/turing.cuh"
#else
#include "cuda_ffi/emulator/wgmma.cuh"
#endif
