// The element type and a thread's place in its warp. Constants that no header defines (kDtype,
// kHeadDim, the tile sizes) come from the plan: see jaxattn/_cuda/plan.py.
#pragma once

#include <ptx.cuh>

#include "common_ffi/visibility.h"

namespace jaxattn {

constexpr bool kIsFloat32 = kDtype == Dtype::kFloat32;
constexpr int kElementBytes = kIsFloat32 ? 4 : 2;
constexpr int kChunkElements = 16 / kElementBytes;

// Columns past the head dim are zeros in shared memory.
constexpr int kPaddedHeadDim = (kHeadDim + 15) / 16 * 16;
constexpr int kPaddedValueDim = (kValueDim + 15) / 16 * 16;

struct alignas(16) Chunk {
  u32 word[4];
};

struct alignas(8) FloatPair {
  float low, high;
};

struct alignas(16) FloatQuad {
  float value[4];
};

using ptx::warp_index;
JAXATTN_INLINE int lane_index() { return ptx::thread_index() % 32; }
// In a fragment, each quad of lanes holds one row.
JAXATTN_INLINE int quad_index() { return lane_index() / 4; }
JAXATTN_INLINE int lane_in_quad() { return lane_index() % 4; }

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

// 16 bytes, of which only the first `count` elements are read. The others are zeros.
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

// Two adjacent elements from an even column on, or as many of them as `room` allows.
JAXATTN_INLINE void store_pair(char* to, int room, float low, float high) {
  if (room <= 0) return;
  if constexpr (!kAligned) {
    store_element(to, low);
    if (room > 1) store_element(to + kElementBytes, high);
  } else if constexpr (kIsFloat32) {
    ptx::store_global(to, FloatPair{low, high});
  } else {
    ptx::store_global(to, ptx::pack_pair<kDtype>(low, high));
  }
}

}  // namespace jaxattn
