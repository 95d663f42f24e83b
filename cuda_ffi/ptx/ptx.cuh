// All the inline PTX and CUDA built-ins that the kernels use. emulator/ptx.cuh has the same
// interface for the host, and the include path picks one of the two. Shared memory is addressed by
// byte offset.
#pragma once

#include "common_ffi/params.h"

#define JAXATTN_KERNEL(name, threads)                      \
  extern "C" __global__ void __launch_bounds__(threads, 1) \
      name(const __grid_constant__ jaxattn::Params p)

#define JAXATTN_UNROLL _Pragma("unroll")
#define JAXATTN_NO_UNROLL _Pragma("unroll 1")

// wgmma's swizzle pattern repeats every 1024 bytes.
extern __shared__ __align__(1024) char jaxattn_shared_memory[];

namespace jaxattn::ptx {

JAXATTN_INLINE int thread_index() { return threadIdx.x; }
// Returns x, on which the whole warp must agree. The shuffle proves that to the compiler.
JAXATTN_INLINE u32 warp_uniform(u32 x) { return __shfl_sync(~0u, x, 0); }
JAXATTN_INLINE int block_index() { return blockIdx.x; }
JAXATTN_INLINE void sync_block() { __syncthreads(); }

// Returns true, in a way that the compiler cannot fold. See scheduling_barrier.
JAXATTN_INLINE bool opaque_true() {
  int layers;
  asm volatile("mov.u32 %0, %%nctaid.z;" : "=r"(layers));
  return layers == 1;
}

// Hides from the compiler how x was computed. It then keeps x in one register, instead of keeping
// its inputs and recomputing it at each use.
JAXATTN_INLINE int opaque(int x) {
  asm("" : "+r"(x));
  return x;
}

// Returns x. What depends on the result is recomputed here, and not hoisted out of the loops around
// it, where it would hold registers.
JAXATTN_INLINE int prevent_hoisting(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

JAXATTN_INLINE char* opaque(char* x) {
  asm("" : "+l"(x));
  return x;
}

JAXATTN_INLINE float shuffle_xor(float x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
JAXATTN_INLINE bool any_lane(bool x) { return __any_sync(~0u, x); }

template <class T>
JAXATTN_INLINE T load_global(const char* from) {
  __builtin_assume(__isGlobal(from));
  return *reinterpret_cast<const T*>(from);
}

template <class T>
JAXATTN_INLINE void store_global(char* to, T value) {
  __builtin_assume(__isGlobal(to));
  *reinterpret_cast<T*>(to) = value;
}

JAXATTN_INLINE u32 shared_address(u32 offset) {
  return static_cast<u32>(__cvta_generic_to_shared(jaxattn_shared_memory)) + offset;
}

template <class T>
JAXATTN_INLINE T load_shared(u32 from) {
  return *static_cast<const T*>(__cvta_shared_to_generic(shared_address(from)));
}

template <class T>
JAXATTN_INLINE void store_shared(u32 to, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(shared_address(to))) = value;
}

// Four 8x8 matrices of 16-bit elements. Lane 8m + r gives the address of row r of matrix m.
JAXATTN_INLINE void load_matrices(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

JAXATTN_INLINE void load_matrices_transposed(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

JAXATTN_INLINE float float16_to_float(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Within 2 units in the last place.
JAXATTN_INLINE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 1 unit in the last place.
JAXATTN_INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The index of the lowest set bit, and one more than the index of the highest.
JAXATTN_INLINE int lowest_bit(u32 x) { return __ffs(x) - 1; }
JAXATTN_INLINE int bit_length(u32 x) { return 32 - __clz(x); }

// CUDA's accurate functions, over the full range.
JAXATTN_INLINE float log2(float x) { return log2f(x); }
JAXATTN_INLINE float exp(float x) { return expf(x); }
JAXATTN_INLINE float log(float x) { return logf(x); }
JAXATTN_INLINE float log1p(float x) { return log1pf(x); }
JAXATTN_INLINE float sqrt(float x) { return sqrtf(x); }

// The kernels are compiled without automatic fusion of multiplies and adds, so that both passes
// round a logit identically. This asks for one explicitly.
JAXATTN_INLINE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }

// Ignores a NaN.
JAXATTN_INLINE float max(float a, float b) { return fmaxf(a, b); }

#ifdef JAXATTN_TURING

// An `if` would become a branch, and a tile's loads would then wait for one another.
JAXATTN_INLINE void load_global_if(bool condition, u32 (&to)[4], const char* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
      : "l"(__cvta_generic_to_global(from)), "r"(int{condition}));
}

// c[16x8] += a[16x8] * b[8x8], in float16.
JAXATTN_INLINE void mma_m16n8k8(float (&c)[4], u32 a0, u32 a1, u32 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(b));
}

JAXATTN_INLINE u16 float_to_float16(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

#else

// Starts a copy of 16 bytes or, if not `should_read`, fills them with zeros and reads nothing.
JAXATTN_INLINE void copy_async(u32 to, const char* from, bool should_read) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(should_read ? 16 : 0)
               : "memory");
}

// Starts a copy of 4 bytes.
JAXATTN_INLINE void copy_word_async(u32 to, const char* from) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from))
               : "memory");
}

// Waits for this thread's copies. Other threads see them only after a barrier.
JAXATTN_INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#define JAXATTN_MMA(shape, type)                                                 \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type           \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// c[16x8] += a[16 x 32 bytes] * b[32 bytes x 8]. Float32 means TF32.
template <Dtype kType>
JAXATTN_INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (kType == Dtype::kFloat32) JAXATTN_MMA("m16n8k8", "tf32");
  if constexpr (kType == Dtype::kBfloat16) JAXATTN_MMA("m16n8k16", "bf16");
  if constexpr (kType == Dtype::kFloat16) JAXATTN_MMA("m16n8k16", "f16");
}

#undef JAXATTN_MMA

// Two 16-bit numbers, `low` at the lower address. cvt takes the upper half first.
template <Dtype kType>
JAXATTN_INLINE u32 pack_pair(float low, float high) {
  u32 pair;
  if constexpr (kType == Dtype::kBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

#endif

}  // namespace jaxattn::ptx

#ifdef JAXATTN_TURING
#include "cuda_ffi/ptx/turing.cuh"
#else
#include "cuda_ffi/ptx/wgmma.cuh"
#endif
