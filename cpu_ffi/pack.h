// Moves rows between an operand (any dtype and strides) and padded float32 blocks in the workspace.
#pragma once

#include "common_ffi/float16.h"
#include "common_ffi/params.h"
#include "common_ffi/visibility.h"
#include "cpu_ffi/vector.h"

namespace jaxattn::cpu {
namespace {

// Queries lie along the lanes, this many at a time, so the softmax needs no horizontal step.
constexpr int kQueryBlock = 64;

JAXATTN_INLINE int padded(int dim) { return round_up(dim, kLanes); }

// The distance between packed rows. Below AVX-512 a product reads one cache line of each row, and
// rows that are a multiple of 512 bytes apart would crowd into a few sets of the L1 cache.
JAXATTN_INLINE int pitch(int dim) {
  return padded(dim) + (kLanes < 16 && padded(dim) % 128 == 0 ? 16 : 0);
}

JAXATTN_INLINE Floats load_as_floats(const char* from, Dtype dtype) {
  switch (dtype) {
    case Dtype::kBfloat16:
      return from_bfloat16<Floats>(__builtin_convertvector(load<Halves>(from), Words));
    case Dtype::kFloat16:
      return from_float16<Floats>(__builtin_convertvector(load<Halves>(from), Words));
    case Dtype::kBool:
      return __builtin_convertvector(__builtin_convertvector(load<Bytes>(from), Ints), Floats);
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
  if (dtype == Dtype::kFloat32) return store_first(to, value, count);
  const Words bits =
      dtype == Dtype::kBfloat16 ? to_bfloat16<Words>(value) : to_float16<Words>(value);
  store_first(to, __builtin_convertvector(bits, Halves), count);
}

// Rows of other heads lie between ours, too far apart for the processor to see a pattern. A loop
// calls this for each row that it reads or writes; the first call also starts the rows before.
JAXATTN_INLINE void prefetch_ahead(Matrix matrix, int row, Range rows, int bytes) {
  constexpr int kRowsAhead = 12, kCacheLine = 64;
  const int last = lesser(row + kRowsAhead, rows.end - 1);
  for (int next = row == rows.begin ? row + 1 : row + kRowsAhead; next <= last; ++next) {
    for (int i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(matrix.row(next) + i);
  }
}

// to[row - rows.begin][pitch(dim)] = factor * from[row]
inline void pack_rows(Matrix from, Dtype dtype, Range rows, int dim, float factor, float* to) {
  const int width = byte_width(dtype);
  for (int row = rows.begin; row < rows.end; ++row, to += pitch(dim)) {
    prefetch_ahead(from, row, rows, dim * width);
    for (int d = 0; d < dim; d += kLanes) {
      store(to + d, load_elements(from.row(row) + d * width, dtype, width, dim - d) * factor);
    }
  }
}

inline void unpack_row(const float* from, float factor, int dim, Dtype dtype, char* to) {
  for (int d = 0; d < dim; d += kLanes) {
    store_elements(to + d * byte_width(dtype), dtype, load(from + d) * factor, dim - d);
  }
}

inline void clear_rows(Matrix to, Dtype dtype, Range rows, int dim) {
  for (int row = rows.begin; row < rows.end; ++row) fill_zero(to.row(row), dim * byte_width(dtype));
}

// [rows][pitch(dim)] becomes blocks of [pitch(dim)][kQueryBlock], with zeros in the spare lanes.
inline void transpose_blocks(const float* from, int rows, int dim, float* to) {
  const int stride = pitch(dim);
  for (int row = 0; row < rows; row += kLanes) {
    float* lanes = to + row / kQueryBlock * kQueryBlock * stride + row % kQueryBlock;
    for (int d = 0; d < dim; d += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        square[i] = row + i < rows ? load(from + (row + i) * stride + d) : Floats{};
      }
      transpose(square);
      for (int i = 0; i < kLanes; ++i) store(lanes + (d + i) * kQueryBlock, square[i]);
    }
  }
}

}  // namespace
}  // namespace jaxattn::cpu
