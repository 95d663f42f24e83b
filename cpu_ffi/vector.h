// SIMD vectors of the instruction set being compiled. The kernels live in an unnamed namespace and
// use no standard-library code, so that the builds for different sets share no symbol.
#pragma once

#include <utility>

#include "common_ffi/base.h"

namespace jaxattn::cpu {
namespace {

#if defined(__AVX512F__) || defined(JAXATTN_WIDEST_VECTORS)  // Tests define this on any processor.
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int __attribute__((vector_size(4 * kLanes)));
using Words = u32 __attribute__((vector_size(4 * kLanes)));
using Halves = u16 __attribute__((vector_size(2 * kLanes)));
using Bytes = u8 __attribute__((vector_size(kLanes)));

template <class T = Floats>
JAXATTN_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
JAXATTN_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(T));
}

JAXATTN_INLINE void add_to(float* to, Floats value) { store(to, load(to) + value); }

JAXATTN_INLINE void fill_zero(void* to, i64 bytes) { __builtin_memset(to, 0, bytes); }

// Subtracting zero, unlike adding it, changes no value and so costs no instruction.
JAXATTN_INLINE Floats splat(float x) { return x - Floats{}; }

JAXATTN_INLINE Ints count_from(int first) {
  Ints lanes = {};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes + first;
}

// 2^x for x <= 0: exactly 1 at 0, exactly 0 from -127 down, and NaN for NaN.
JAXATTN_INLINE Floats exp2(Floats x) {
  // Adding this leaves round(x) + 127, the exponent field of the result, in the lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127.0f;
  x = greater(splat(-127.0f), x);
  const Floats rounded = x + kRounder;
  const Floats fraction = x - (rounded - kRounder);
  // Minimax fit of (2^f - 1) / f for |f| <= 0.5.
  Floats series = fraction * 1.5353362e-4f + 1.3398875e-3f;
  series = series * fraction + 9.61843692e-3f;
  series = series * fraction + 5.55033237e-2f;
  series = series * fraction + 0.240226477f;
  series = series * fraction + 0.693147182f;
  return (series * fraction + 1.0f) * bit_cast<Floats>(bit_cast<Words>(rounded) << 23);
}

JAXATTN_INLINE Floats exp(Floats x) { return exp2(x * kLog2E); }

JAXATTN_INLINE Floats reciprocal(Floats x) { return 1.0f / x; }

// Within each group of kGroup lanes, takes pieces of kPiece lanes from a and b in turn: from the
// groups' first halves, or with kHalf = 1 from their second.
template <int kGroup, int kPiece, int kHalf, int... kLane>
JAXATTN_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  constexpr auto source = [](int lane) {
    const int piece = lane % kGroup / kPiece;
    return piece % 2 * kLanes + lane / kGroup * kGroup + kHalf * kGroup / 2 + piece / 2 * kPiece +
           lane % kPiece;
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{source(kLane)...});
#endif
}

// Transposes squares of kGroup / kPiece pieces, by perfect shuffles of rows kPiece apart.
template <int kGroup, int kPiece>
JAXATTN_INLINE void transpose_pieces(Floats (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
#pragma GCC unroll 2
  for (int round = kPiece; round < kGroup; round *= 2) {
    Floats next[kLanes];
#pragma GCC unroll 8
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      const int group = pair / (kGroup / 2) * kGroup, i = pair % (kGroup / 2);
      const int to = group + i / kPiece * 2 * kPiece + i % kPiece;
      const Floats a = rows[group + i], b = rows[group + i + kGroup / 2];
      next[to] = interleave<kGroup, kPiece, 0>(a, b, lanes);
      next[to + kPiece] = interleave<kGroup, kPiece, 1>(a, b, lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// In two steps, because AVX2 has no shuffle that interleaves floats across 128-bit halves.
JAXATTN_INLINE void transpose(Floats (&rows)[kLanes]) {
  transpose_pieces<4, 1>(rows);
  transpose_pieces<kLanes, 4>(rows);
}

}  // namespace
}  // namespace jaxattn::cpu
