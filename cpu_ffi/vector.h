// SIMD vectors of the instruction set being compiled. The kernels live in an unnamed namespace and
// use no standard-library code, so that the builds for different sets share no symbol.
#pragma once

#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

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

#ifdef __AVX512F__
// GCC 12 warns of an uninitialised value inside the intrinsics that take no mask.
constexpr __mmask16 kAllLanes = 0xffff;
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

JAXATTN_INLINE bool any(Ints x) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(bit_cast<__m512i>(x), bit_cast<__m512i>(x));
#elif defined(__AVX2__)
  return !_mm256_testz_si256(bit_cast<__m256i>(x), bit_cast<__m256i>(x));
#else
  int bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= x[lane];
  return bits;
#endif
}

// The greater of each pair of lanes, or b's if either is NaN. GCC would compare and blend where
// one operand is a constant.
JAXATTN_INLINE Floats maximum(Floats a, Floats b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_max_ps(a, b);
#else
  return greater(a, b);
#endif
}

// Replaces each x <= 0 by 2^x: exactly 1 at 0, 0 from -127 down, and NaN for NaN. The vectors are
// interleaved step by step, because one vector's dependency chain would leave the execution units
// idle.
template <int kCount>
JAXATTN_INLINE void exp2_in_place(Floats (&x)[kCount]) {
  // Minimax fit of 2^f for |f| <= 0.5, from the highest power down.
  constexpr float kSeries[] = {
      1.5353362e-4f, 1.3398875e-3f, 9.61843692e-3f, 5.55033237e-2f, 0.240226477f,
      0.693147182f,  1.0f};
  Floats fraction[kCount], series[kCount];
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
#ifdef __AVX512F__
    fraction[i] = _mm512_maskz_reduce_ps(kAllLanes, x[i], _MM_FROUND_NO_EXC);
    x[i] -= fraction[i];
#else
    // Adding this leaves round(x) + 127, the exponent field of the result, in the lowest bits.
    constexpr float kRounder = 0x1.8p23f + 127.0f;
    const Floats bounded = maximum(splat(-127.0f), x[i]);
    x[i] = bounded + kRounder;
    fraction[i] = bounded - (x[i] - kRounder);
#endif
    series[i] = splat(kSeries[0]);
  }
#pragma GCC unroll 6
  for (int power = 1; power < 7; ++power) {
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) series[i] = series[i] * fraction[i] + kSeries[power];
  }
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
#ifdef __AVX512F__
    x[i] = _mm512_maskz_scalef_ps(kAllLanes, series[i], x[i]);
#else
    x[i] = series[i] * bit_cast<Floats>(bit_cast<Words>(x[i]) << 23);
#endif
  }
}

JAXATTN_INLINE Floats exp2(Floats x) {
  Floats one[] = {x};
  exp2_in_place(one);
  return one[0];
}

JAXATTN_INLINE Floats exp(Floats x) { return exp2(x * kLog2E); }

// Calls visit(offset, exp(from[offset] - shift)) for each of kCount vectors from `first` on.
template <int kCount, class Visit>
JAXATTN_INLINE void visit_exponentials(const float* from, int first, Floats shift, Visit visit) {
  Floats x[kCount];
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) x[i] = (load(from + first + i * kLanes) - shift) * kLog2E;
  exp2_in_place(x);
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) visit(first + i * kLanes, x[i]);
}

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

// Combines the pieces within each group of kGroup lanes, for kGroup / kPiece vectors at once.
template <int kGroup, int kPiece, class Combine>
JAXATTN_INLINE Floats reduce_pieces(Floats* rows, Combine combine) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
#pragma GCC unroll 2
  for (int half = kGroup / kPiece / 2; half > 0; half /= 2) {
#pragma GCC unroll 2
    for (int i = 0; i < half; ++i) {
      rows[i] = combine(interleave<kGroup, kPiece, 0>(rows[i], rows[i + half], lanes),
                        interleave<kGroup, kPiece, 1>(rows[i], rows[i + half], lanes));
    }
  }
  return rows[0];
}

// Lane i of the result combines all the lanes of rows[i], in an order that is the same for every i.
template <class Combine>
JAXATTN_INLINE Floats reduce_rows(const Floats (&rows)[kLanes], Combine combine) {
  Floats quarters[kLanes / 4];
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 4) {
    Floats four[] = {rows[i], rows[i + 1], rows[i + 2], rows[i + 3]};
    quarters[i / 4] = reduce_pieces<4, 1>(four, combine);
  }
  return reduce_pieces<kLanes, 4>(quarters, combine);
}

JAXATTN_INLINE Floats row_sums(const Floats (&rows)[kLanes]) {
  return reduce_rows(rows, [](Floats a, Floats b) { return a + b; });
}

JAXATTN_INLINE Floats row_maxima(const Floats (&rows)[kLanes]) {
  return reduce_rows(rows, [](Floats a, Floats b) { return maximum(a, b); });
}

}  // namespace
}  // namespace jaxattn::cpu
