// The element type and a thread's place in its warp. Constants that no header defines (kDtype,
// kHeadDim, the tile sizes) come from the plan: see jaxattn/_backends/cuda/plan.py.
#pragma once

#include <ptx.cuh>

#include "common_ffi/visibility.h"

namespace jaxattn {

constexpr bool kIsFloat32 = kDtype == Dtype::kFloat32;
// The tensor cores would truncate, so every operand is rounded, once, before they read it.
constexpr bool kRoundsToTf32 = kIsFloat32 && !kSplitFloat32;
constexpr int kElementBytes = kIsFloat32 ? 4 : 2;
constexpr int kChunkElements = 16 / kElementBytes;

// Columns past the head dim are zeros in shared memory.
constexpr int kDimMultiple = 16 * kDepthSplits;
constexpr int kPaddedHeadDim = (kHeadDim + kDimMultiple - 1) / kDimMultiple * kDimMultiple;
constexpr int kPaddedValueDim = (kValueDim + kDimMultiple - 1) / kDimMultiple * kDimMultiple;

struct alignas(16) Chunk {
  u32 word[4];
};

struct alignas(8) WordPair {
  u32 low, high;
};

struct alignas(8) FloatPair {
  float low, high;
};

struct alignas(16) FloatQuad {
  float value[4];
};

// Every lane must call it.
JAXATTN_INLINE int warp_index() { return ptx::warp_uniform(u32(ptx::thread_index()) / 32); }
JAXATTN_INLINE int lane_index() { return ptx::thread_index() & 31; }
// In a fragment, each quad of lanes holds one row.
JAXATTN_INLINE int quad_index() { return lane_index() >> 2; }
JAXATTN_INLINE int lane_in_quad() { return lane_index() & 3; }

// Always true. If kEnabled, the compiler cannot move code into or out of an `if` on it. It then
// starts fewer loads and products early, which takes fewer registers.
template <bool kEnabled = true>
JAXATTN_INLINE bool scheduling_barrier() {
  return !kEnabled || ptx::opaque_true();
}

JAXATTN_INLINE u32 shuffle_bits(u32 x, int lanes) {
  return bit_cast<u32>(ptx::shuffle_xor(bit_cast<float>(x), lanes));
}

template <int kLanes>
JAXATTN_INLINE float sum_over_lanes(float x) {
  JAXATTN_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) x += ptx::shuffle_xor(x, distance);
  return x;
}

JAXATTN_INLINE float max_over_quad(float x) {
  x = ptx::max(x, ptx::shuffle_xor(x, 1));
  return ptx::max(x, ptx::shuffle_xor(x, 2));
}

JAXATTN_INLINE float exponential(float x) { return ptx::exp2(x * kLog2E); }

// Adds half of TF32's last place; the tensor cores drop the bits below it. That would turn the
// usual NaN, which is all ones, into zero.
JAXATTN_INLINE float round_to_tf32(float x) {
  return x == x ? bit_cast<float>(bit_cast<u32>(x) + 0x1000u) : x;
}

template <Dtype kType>
JAXATTN_INLINE float to_float(u32 bits) {
  if constexpr (kType == Dtype::kFloat32)
    return bit_cast<float>(bits);
  else if constexpr (kType == Dtype::kBfloat16)
    return bit_cast<float>(bits << 16);
  else
    return ptx::float16_to_float(static_cast<u16>(bits));
}

template <Dtype kType>
JAXATTN_INLINE u32 load_bits(const char* from) {
  if constexpr (kType == Dtype::kFloat32)
    return ptx::load_global<u32>(from);
  else
    return ptx::load_global<u16>(from);
}

JAXATTN_INLINE float element_of(const Chunk& chunk, int i) {
  return to_float<kDtype>(kIsFloat32 ? chunk.word[i % 4] : chunk.word[i / 2] >> (i % 2 * 16));
}

// Loads 16 bytes, of which only the first `count` elements are read. The others are zeros.
JAXATTN_INLINE Chunk load_chunk(const char* from, int count) {
  Chunk chunk = {};
  if constexpr (kAligned) {
    if (count > 0) chunk = ptx::load_global<Chunk>(from);
  } else {
    JAXATTN_UNROLL
    for (int i = 0; i < kChunkElements; ++i) {
      const u32 bits = i < count ? load_bits<kDtype>(from + i * kElementBytes) : 0;
      chunk.word[i * kElementBytes / 4] |= bits << (i * kElementBytes % 4 * 8);
    }
  }
  return chunk;
}

JAXATTN_INLINE void store_element(char* to, float x) {
  if constexpr (kIsFloat32)
    ptx::store_global(to, x);
  else
    ptx::store_global(to, static_cast<u16>(ptx::pack_pair<kDtype>(x, x)));
}

// Stores the first `room` of 16 columns, of which lane t of a quad holds 2t, 2t + 1, 2t + 8 and 2t
// + 9. Every lane must call it.
JAXATTN_INLINE void store_16_columns(char* to, int room, int t, const FloatQuad& own) {
  const int column = 2 * t;
  const float (&x)[4] = own.value;
  if constexpr (!kAligned) {
    JAXATTN_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int at = column + i / 2 * 8 + i % 2;
      if (at < room) store_element(to + at * kElementBytes, x[i]);
    }
  } else if constexpr (kIsFloat32) {
    if (column < room) ptx::store_global(to + 4 * column, FloatPair{x[0], x[1]});
    if (column + 8 < room) ptx::store_global(to + 4 * column + 32, FloatPair{x[2], x[3]});
  } else {
    // Neighbours trade a pair, which leaves each with four adjacent columns.
    const u32 left = ptx::pack_pair<kDtype>(x[0], x[1]), right = ptx::pack_pair<kDtype>(x[2], x[3]);
    const bool odd = t % 2;
    const u32 traded = shuffle_bits(odd ? left : right, 1);
    const int at = odd ? column + 6 : column;
    if (at < room)
      ptx::store_global(to + 2 * at, WordPair{odd ? traded : left, odd ? right : traded});
  }
}

}  // namespace jaxattn
