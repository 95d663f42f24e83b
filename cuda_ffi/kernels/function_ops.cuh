// The types and operations that the generated code of a score or mask function uses.
// _backends/cuda/functions.py writes that code, and _score_functions/program.py defines each
// operation.
#pragma once

#include "common_ffi/float16.h"
#include "common_ffi/softmax.h"
#include "cuda_ffi/kernels/element.cuh"

namespace jaxattn {

// An array that the functions read.
struct TermType {
  TermKind kind;
  Dtype dtype;
  bool in_score;  // If not, only the mask function reads it.
};

// The score function's result and its slopes, which are its partial derivatives.
struct ScoreAndSlopes {
  float score;
  float score_slope;                 // With respect to the input score.
  float term_slopes[kMaxTermGrads];  // With respect to each term, by slot.
};

namespace ops {

// Integers wrap, and no division is undefined.
JAXATTN_INLINE int add(int a, int b) { return u32(a) + u32(b); }
JAXATTN_INLINE int sub(int a, int b) { return u32(a) - u32(b); }
JAXATTN_INLINE int mul(int a, int b) { return u32(a) * u32(b); }
JAXATTN_INLINE int div(int a, int b) { return b == 0 ? -1 : b == -1 ? sub(0, a) : a / b; }
JAXATTN_INLINE int rem(int a, int b) { return b == 0 ? a : b == -1 ? 0 : a % b; }
JAXATTN_INLINE int abs(int a) { return a < 0 ? sub(0, a) : a; }
JAXATTN_INLINE int minimum(int a, int b) { return lesser(a, b); }
JAXATTN_INLINE int maximum(int a, int b) { return greater(a, b); }
JAXATTN_INLINE int bitwise_and(int a, int b) { return a & b; }
JAXATTN_INLINE int bitwise_or(int a, int b) { return a | b; }
JAXATTN_INLINE int bitwise_xor(int a, int b) { return a ^ b; }
JAXATTN_INLINE float to_float(int a) { return static_cast<float>(a); }

JAXATTN_INLINE float add(float a, float b) { return a + b; }
JAXATTN_INLINE float sub(float a, float b) { return a - b; }
JAXATTN_INLINE float mul(float a, float b) { return a * b; }
JAXATTN_INLINE float div(float a, float b) { return a / b; }
JAXATTN_INLINE float abs(float a) { return bit_cast<float>(bit_cast<u32>(a) & 0x7fffffffu); }
JAXATTN_INLINE float minimum(float a, float b) { return (a < b) | (a != a) ? a : b; }
JAXATTN_INLINE float maximum(float a, float b) { return (a > b) | (a != a) ? a : b; }

using ptx::exp;
using ptx::log;
using ptx::log1p;
using ptx::sqrt;

JAXATTN_INLINE float tanh(float a) {
  return accurate_tanh(
      a, [](float x) { return ptx::exp2(x); }, [](float x) { return ptx::reciprocal(x); });
}

JAXATTN_INLINE float sigmoid(float a) { return ptx::reciprocal(1.0f + exp(-a)); }

JAXATTN_INLINE float round_bfloat16(float a) { return from_bfloat16<float>(to_bfloat16<u32>(a)); }
JAXATTN_INLINE float round_float16(float a) { return from_float16<float>(to_float16<u32>(a)); }

template <class T>
JAXATTN_INLINE int lt(T a, T b) {
  return a < b;
}

template <class T>
JAXATTN_INLINE int le(T a, T b) {
  return a <= b;
}

template <class T>
JAXATTN_INLINE int eq(T a, T b) {
  return a == b;
}

template <class T>
JAXATTN_INLINE int ne(T a, T b) {
  return a != b;
}

template <class T>
JAXATTN_INLINE T where(int condition, T a, T b) {
  return condition != 0 ? a : b;
}

}  // namespace ops

// The chain rule. A hidden score has a gradient of 0, which must stay 0 even if its slope is NaN.
JAXATTN_INLINE float times_slope(float grad, float slope) {
  return grad == 0.0f ? 0.0f : grad * slope;
}

}  // namespace jaxattn
