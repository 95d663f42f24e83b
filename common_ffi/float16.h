// Conversions between float32 and the 16-bit types on the host, rounding to nearest even. `Float`
// and `Bits` are float and u32, or vectors of them. None depends on how denormals are flushed.
#pragma once

#include "common_ffi/base.h"

namespace jaxattn {

template <class Float, class Bits>
JAXATTN_INLINE Float from_bfloat16(Bits bits) {
  return bit_cast<Float>(bits << 16);
}

template <class Bits, class Float>
JAXATTN_INLINE Bits to_bfloat16(Float x) {
  const Bits bits = bit_cast<Bits>(x);
  return x != x ? Bits{} + 0x7fffu : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
}

constexpr u32 kHalfExponentGap = (127u - 15u) << 23;
// The bits of 0.5f. Its ulp is 2^-24, the same as that of a subnormal float16.
constexpr u32 kHalfSubnormalBase = 126u << 23;

template <class Float, class Bits>
JAXATTN_INLINE Float from_float16(Bits bits) {
  const Bits magnitude = bits & 0x7fffu;
  const Bits normal = (magnitude << 13) + kHalfExponentGap;
  const Bits subnormal = bit_cast<Bits>(bit_cast<Float>(magnitude | kHalfSubnormalBase) - 0.5f);
  const Bits wide = magnitude < 0x400u    ? subnormal
                    : magnitude < 0x7c00u ? normal
                                          : normal | 0x7f800000u;
  return bit_cast<Float>(wide | (bits & 0x8000u) << 16);
}

template <class Bits, class Float>
JAXATTN_INLINE Bits to_float16(Float x) {
  const Bits bits = bit_cast<Bits>(x);
  const Bits magnitude = bits & 0x7fffffffu;
  const Bits normal = (magnitude - kHalfExponentGap + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  const Bits subnormal = bit_cast<Bits>(bit_cast<Float>(magnitude) + 0.5f) - kHalfSubnormalBase;
  const Bits narrow =
      magnitude < kHalfExponentGap + (1u << 23) ? subnormal : lesser(normal, Bits{} + 0x7c00u);
  return x != x ? Bits{} + 0x7fffu : narrow | ((bits >> 16) & 0x8000u);
}

}  // namespace jaxattn
