// Basic types and helpers for the CPU and CUDA kernels. NVRTC has no standard library, so nothing
// here includes one.
#pragma once

// Always inlined: the CPU kernels are built once per instruction set, and the linker must never
// pick an AVX-512 copy of a shared function for a caller that runs on an older processor.
#ifdef __CUDACC__
#define JAXATTN_INLINE __device__ __forceinline__
#else
#define JAXATTN_INLINE inline __attribute__((always_inline))
#endif

namespace jaxattn {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

constexpr float kLog2E = 1.44269504f;

template <class To, class From>
JAXATTN_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC__
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(&to, &from, sizeof(To));
#endif
  return to;
}

JAXATTN_INLINE float negative_infinity() { return bit_cast<float>(0xff800000u); }

template <class T>
JAXATTN_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
JAXATTN_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

template <class T>
JAXATTN_INLINE constexpr T clamp(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

template <class T>
JAXATTN_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
JAXATTN_INLINE constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

}  // namespace jaxattn
