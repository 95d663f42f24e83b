// Elementwise helpers for the softmax. `Float` is float or a vector of them.
#pragma once

#include "common_ffi/base.h"

namespace jaxattn {

// Returns what to subtract from a row's logits: its maximum, or 0 if every key is masked.
template <class Float>
JAXATTN_INLINE Float softmax_shift(Float maximum) {
  return maximum == negative_infinity() ? Float{} : maximum;
}

// Returns 0 for a fully masked row, so that its output is zero and not NaN.
JAXATTN_INLINE float inverse_sum(float sum) { return sum == 0.0f ? 0.0f : 1.0f / sum; }

// tanh with a small relative error near 0 too, because softcap multiplies it by 30 or 50.
template <class Float, class Exp2, class Reciprocal>
JAXATTN_INLINE Float accurate_tanh(Float x, Exp2 exp2, Reciprocal reciprocal) {
  const Float square = x * x;
  // Minimax fit of (tanh(x) / x - 1) / x^2 for |x| <= 0.625.
  Float series = square * -5.7170447e-3f + 2.06505861e-2f;
  series = series * square - 5.37434965e-2f;
  series = series * square + 0.133314908f;
  series = series * square - 0.333332837f;
  const Float decay = exp2((x < 0.0f ? x : -x) * (2.0f * kLog2E));
  const Float magnitude = (1.0f - decay) * reciprocal(1.0f + decay);
  return square < 0.625f * 0.625f ? series * square * x + x : x < 0.0f ? -magnitude : magnitude;
}

}  // namespace jaxattn
