// Moves rows between an operand (any dtype and strides) and padded float32 blocks in the workspace.
#pragma once

#include "common_ffi/float16.h"
#include "common_ffi/params.h"
#include "common_ffi/visibility.h"
#include "cpu_ffi/vector.h"

namespace jaxattn::cpu {
namespace {

JAXATTN_INLINE int padded(int dim) { return round_up(dim, kLanes); }

// The distance between packed rows. A product reads only a few cache lines of each row, and rows
// that are a large power of two apart would crowd into a few sets of the L1 cache.
JAXATTN_INLINE int pitch(int dim) { return padded(dim) + (padded(dim) % (8 * kLanes) ? 0 : 16); }

// Loads kLanes Halves or Bytes, and widens each to 32 bits. GCC would convert them piece by piece.
template <class Narrow>
JAXATTN_INLINE Words load_widened(const char* from) {
  [[maybe_unused]] constexpr bool kHalves = sizeof(Narrow) == sizeof(Halves);
#if defined(__AVX512F__)
  if constexpr (kHalves)
    return bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(kAllLanes, load<__m256i>(from)));
  return bit_cast<Words>(_mm512_maskz_cvtepu8_epi32(kAllLanes, load<__m128i>(from)));
#elif defined(__AVX2__)
  if constexpr (kHalves) return bit_cast<Words>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  return bit_cast<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<i64>(from))));
#else
  return __builtin_convertvector(load<Narrow>(from), Words);
#endif
}

JAXATTN_INLINE Floats load_as_floats(const char* from, Dtype dtype) {
  switch (dtype) {
    case Dtype::kBfloat16:
      return from_bfloat16<Floats>(load_widened<Halves>(from));
    case Dtype::kFloat16:
#if defined(__AVX512F__)
      return _mm512_maskz_cvtph_ps(kAllLanes, load<__m256i>(from));
#elif defined(__F16C__) && defined(__AVX2__)
      return _mm256_cvtph_ps(load<__m128i>(from));
#else
      return from_float16<Floats>(load_widened<Halves>(from));
#endif
    case Dtype::kBool:
      return __builtin_convertvector(bit_cast<Ints>(load_widened<Bytes>(from)), Floats);
    default:
      return load(from);
  }
}

template <class Element>
Floats gather(const char* from, Dtype dtype, i64 stride, int count) {
  Element elements[sizeof(Floats) / sizeof(Element)] = {};
  for (int i = 0; i < count; ++i) elements[i] = load<Element>(from + i * stride);
  return load_as_floats(reinterpret_cast<const char*>(elements), dtype);
}

// Up to kLanes elements that lie `stride` bytes apart. Lanes past `count` are zero.
JAXATTN_INLINE Floats load_elements(const char* from, Dtype dtype, i64 stride, int count) {
  const int width = byte_width(dtype);
  if (count >= kLanes && stride == width) return load_as_floats(from, dtype);
  count = lesser(count, kLanes);
#ifdef __AVX2__
  if (dtype == Dtype::kFloat32 && stride == width) {
    const auto* floats = reinterpret_cast<const float*>(from);
#ifdef __AVX512F__
    return _mm512_maskz_loadu_ps((1 << count) - 1, floats);
#else
    return _mm256_maskload_ps(floats, bit_cast<__m256i>(count_from(0) < count));
#endif
  }
#endif
  return width == 4   ? gather<u32>(from, dtype, stride, count)
         : width == 2 ? gather<u16>(from, dtype, stride, count)
                      : gather<u8>(from, dtype, stride, count);
}

template <class Vector>
JAXATTN_INLINE void store_first(char* to, Vector value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int i = 0; i < count; ++i) store(to + i * sizeof(value[0]), value[i]);
}

JAXATTN_INLINE void store_elements(char* to, Dtype dtype, Floats value, int count) {
#ifdef __AVX512F__
  if (dtype == Dtype::kFloat32)
    return _mm512_mask_storeu_ps(to, (1 << lesser(count, kLanes)) - 1, value);
#endif
  if (dtype == Dtype::kFloat32) return store_first(to, value, count);
  const Words bits =
      dtype == Dtype::kBfloat16 ? to_bfloat16<Words>(value) : to_float16<Words>(value);
  store_first(to, __builtin_convertvector(bits, Halves), count);
}

// to[0 : padded(dim)] = factor * from[0 : dim], with zeros in the spare lanes.
JAXATTN_INLINE void pack_row(const char* from, Dtype dtype, int dim, float factor, float* to) {
  const int width = byte_width(dtype);
  int d = 0;
  const auto whole_vectors = [&](Dtype known) __attribute__((always_inline)) {
    for (; d + kLanes <= dim; d += kLanes)
      store(to + d, load_as_floats(from + d * byte_width(known), known) * factor);
  };
  // Each call has a constant dtype, so its loop does not branch on it.
  if (dtype == Dtype::kFloat32) whole_vectors(Dtype::kFloat32);
  if (dtype == Dtype::kBfloat16) whole_vectors(Dtype::kBfloat16);
  if (dtype == Dtype::kFloat16) whole_vectors(Dtype::kFloat16);
  if (d < dim) store(to + d, load_elements(from + d * width, dtype, width, dim - d) * factor);
}

JAXATTN_INLINE void unpack_row(const float* from, float factor, int dim, Dtype dtype, char* to) {
  int d = 0;
  if (dtype == Dtype::kFloat32) {
    for (; d + kLanes <= dim; d += kLanes) store(to + d * sizeof(float), load(from + d) * factor);
  }
  for (; d < dim; d += kLanes)
    store_elements(to + d * byte_width(dtype), dtype, load(from + d) * factor, dim - d);
}

// Rows of float32 that can be read in whole vectors: packed, or an operand's own.
struct FloatRows {
  const float* data;
  i64 stride;

  JAXATTN_INLINE const float* row(int i) const { return data + i * stride; }
  JAXATTN_INLINE FloatRows from_row(int i) const { return {row(i), stride}; }
};

// Lane j of square[i] becomes element d + i of row first + j. A row outside `valid` is never read:
// the nearest valid one takes its place.
JAXATTN_INLINE void load_transposed(FloatRows from, Range valid, int first, int d,
                                    Floats (&square)[kLanes]) {
  const float* row = from.row(greater(first, valid.begin)) + d;
  if (first >= valid.begin && first + kLanes <= valid.end) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i, row += from.stride) square[i] = load(row);
  } else {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      square[i] = load(row);
      if (first + i >= valid.begin && first + i + 1 < valid.end) row += from.stride;
    }
  }
  transpose(square);
}

}  // namespace
}  // namespace jaxattn::cpu
