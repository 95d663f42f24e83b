// Vectorised elementary functions for score functions. They accept any input, whereas the softmax's
// exp() needs x <= 0.
#pragma once

#include "cpu_ffi/vector.h"

namespace jaxattn::cpu {
namespace {

// ln 2 in two parts. A small whole number times the first is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

JAXATTN_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

JAXATTN_INLINE Floats power_of_two(Ints n) {
  return bit_cast<Floats>(bit_cast<Words>(n + 127) << 23);
}

JAXATTN_INLINE Floats full_exp(Floats x) {
  const Floats bounded = clamp(x, splat(-104.0f), splat(89.0f));
  const Ints n = __builtin_convertvector(bounded * kLog2E, Ints);
  const Floats rest = bounded - to_floats(n) * kLn2High - to_floats(n) * kLn2Low;
  // 2^n is applied in two factors, because it may be out of range when the result is not.
  return x != x ? x : exp(rest) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

JAXATTN_INLINE Floats log(Floats x) {
  // x = 2^n * m, with m between sqrt(1/2) and sqrt(2), and log m = 2 atanh((m - 1) / (m + 1)).
  constexpr u32 kRootOfHalf = 0x3f3504f3;
  const Words shifted = bit_cast<Words>(x) - kRootOfHalf;
  const Floats n = to_floats(bit_cast<Ints>(shifted) >> 23);
  const Floats m = bit_cast<Floats>((shifted & 0x7fffffu) + kRootOfHalf);
  const Floats s = (m - 1.0f) / (m + 1.0f), square = s * s;
  const Floats series = ((square * (2.0f / 9) + 2.0f / 7) * square + 2.0f / 5) * square + 2.0f / 3;
  const Floats result = n * kLn2High + (2.0f * s + (series * square * s + n * kLn2Low));
  const Floats special = x == 0.0f  ? splat(negative_infinity())
                         : x < 0.0f ? splat(__builtin_nanf(""))
                                    : x;
  return (x > 0.0f) & (x < -negative_infinity()) ? result : special;
}

JAXATTN_INLINE Floats log1p(Floats x) {
  // The quotient undoes the rounding of the sum.
  const Floats sum = 1.0f + x;
  return (sum == 1.0f) | (sum == -negative_infinity()) ? x : log(sum) * (x / (sum - 1.0f));
}

JAXATTN_INLINE Floats sqrt(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// Integer division that rounds towards zero, and gives -1 for a divisor of 0, as XLA does. Dividing
// in double precision gives the exact result.
JAXATTN_INLINE Ints quotient(Ints a, Ints b) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  const Ints safe = (b == 0) | (b == -1) ? Ints{} + 1 : b;
  const Ints result = __builtin_convertvector(
      __builtin_convertvector(a, Doubles) / __builtin_convertvector(safe, Doubles), Ints);
  return b == 0 ? Ints{} - 1 : b == -1 ? bit_cast<Ints>(-bit_cast<Words>(a)) : result;
}

}  // namespace
}  // namespace jaxattn::cpu
