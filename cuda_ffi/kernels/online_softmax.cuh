// The forward pass's softmax, one tile of keys at a time.
#pragma once

#include "cuda_ffi/kernels/logits.cuh"

namespace jaxattn {

// A row's weights are exp(logit - running maximum). As in FlashAttention-4, the running maximum is
// updated only once a logit exceeds it by a margin, so that most tiles need no shuffle and no
// rescaling of the output.
template <class Scores>
class OnlineSoftmax {
 public:
  // An attention sink is an extra logit with no value, so it initialises the maximum and the sum.
  JAXATTN_INLINE explicit OnlineSoftmax(float sink) {
    JAXATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      max_[i] = sink == negative_infinity() ? kLowest : sink;
      sum_[i] = sink != negative_infinity() && lane_in_quad() == 0 ? 1.0f : 0.0f;
    }
    subtracts_first_ = is_subtracted_first(max_[0]);
  }

  // Turns the logits `scores * scale` into weights. If a maximum changes, the whole warp calls
  // rescale(i, factor) for each row, which must multiply the output so far by the factor.
  template <class Rescale>
  JAXATTN_INLINE void step(Scores& scores, float scale, Rescale rescale) {
    float largest[kRows];
    bool exceeds_margin = false;
    JAXATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      largest[i] = scores(i, 0);
      JAXATTN_UNROLL
      for (int j = 1; j < Scores::kOwnColumns; ++j) largest[i] = ptx::max(largest[i], scores(i, j));
      largest[i] *= scale;
      exceeds_margin |= largest[i] > max_[i] + kMargin;
    }
    if (ptx::any_lane(exceeds_margin)) update_maxima(largest, rescale);
    exponentiate(scores, scale);
  }

  // Normalises `out` and saves the statistics of `rows`. Rows from `valid_end` on are padding, and
  // become zeros.
  template <class Output>
  JAXATTN_INLINE void finish(Output& out, Matrix stats, Range rows, int valid_end) const {
    JAXATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const int row = rows.begin + Scores::row(i);
      const float sum = sum_over_lanes<4>(sum_[i]);
      const bool is_valid = row < valid_end;
      const float factor = inverse_sum(sum);
      JAXATTN_UNROLL
      for (int j = 0; j < Output::kOwnColumns; ++j)
        out(i, j) = is_valid ? out(i, j) * factor : 0.0f;
      if (row < rows.end && lane_in_quad() == 0) {
        ptx::store_global(stats.at(row, 0),
                          is_valid && sum != 0.0f ? max_[i] : negative_infinity());
        ptx::store_global(stats.at(row, 1), is_valid ? sum : 0.0f);
      }
    }
  }

 private:
  static constexpr int kRows = Scores::kOwnRows;
  static constexpr float kLowest = -0x1.fffffep127f;  // The maximum of a row with no key yet.
  // When it is added to a large maximum, rounding may double the margin to 8, and exp(8) still fits
  // float16. Full float32 has no margin, which keeps its largest weight at exactly 1.
  static constexpr float kMargin = kSplitFloat32 ? 0.0f : 4.0f;

  template <class Rescale>
  JAXATTN_INLINE void update_maxima(const float (&own_largest)[kRows], Rescale rescale) {
    bool large = false;
    JAXATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const float largest = max_over_quad(own_largest[i]);
      const bool moves = largest > max_[i] + kMargin;
      const float decay = moves ? exponential(max_[i] - largest) : 1.0f;
      max_[i] = moves ? largest : max_[i];
      sum_[i] *= decay;
      rescale(i, decay);
      large |= is_subtracted_first(max_[i]);
    }
    subtracts_first_ = ptx::any_lane(large);
  }

  JAXATTN_INLINE void exponentiate(Scores& scores, float scale) {
    float max_factor = -kLog2E;
    if (kSplitFloat32 || subtracts_first_) {
      Scores::for_each([&](int i, int j) { scores(i, j) = scores(i, j) * scale - max_[i]; });
      scale = 1.0f;
      max_factor = 0.0f;
    }
    JAXATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float sum = -0.0f;  // Unlike +0, adding to it takes no instruction.
      JAXATTN_UNROLL
      for (int j = 0; j < Scores::kOwnColumns; ++j) {
        scores(i, j) = ptx::exp2(ptx::fma(scores(i, j), scale * kLog2E, max_[i] * max_factor));
        sum += scores(i, j);
      }
      sum_[i] += sum;
    }
  }

  float max_[kRows];
  float sum_[kRows];  // This lane's share; the quad adds them at the end.
  bool subtracts_first_;
};

}  // namespace jaxattn
