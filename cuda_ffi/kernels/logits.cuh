// Turns a warp's dot products into logits. Options that the kernel was not compiled for cost
// nothing, and only tiles on the edge of the visible band compare positions.
#pragma once

#include "common_ffi/dropout.h"
#include "common_ffi/softmax.h"
#include "cuda_ffi/kernels/score_operands.cuh"

namespace jaxattn {

JAXATTN_INLINE Band band_of(const Params& p, const Example& example) {
  return Band::of(p, example, [](const char* at) { return ptx::load_global<int>(at); });
}

// Word 0 of a head's seed is for queries, and word 1 for keys.
JAXATTN_INLINE u32 dropout_seed(const Params& p, const Example& example, int head, int word) {
  return kHasDropout ? ptx::load_global<u32>(p.seeds.matrix(example, head).at(0, word)) : 0;
}

// Returns whether the shift must be subtracted in an instruction of its own. Otherwise exp(logit -
// shift) is one multiply-add and one exp2, with shift * log2(e) rounded in advance. Up to a shift
// of 128 that rounding error is at most 2^-17, far below that of the products' operands, but too
// much for full float32.
JAXATTN_INLINE bool is_subtracted_first(float shift) {
  return kSplitFloat32 || shift > 128.0f || shift < -128.0f;
}

// The logits in the rows of one warp. A tile goes through `cap`, `apply_function` and `add_bias`,
// then `finish_edge` if it is on the band's edge, and then `hide_masked`.
template <class Scores, RowsAre kRows>
class Logits {
 public:
  JAXATTN_INLINE Logits(const Params& p, const Band& band, int first_row)
      : p_(p),
        band_(kByQueries ? band : Band{band.keys, band.queries, -band.highest, -band.lowest}),
        first_row_(first_row),
        inverse_softcap_(kHasSoftcap ? 1.0f / p.softcap : 0.0f) {}

  JAXATTN_INLINE bool is_edge(int tile) const {
    const Range columns = tile_range(tile, Scores::kColumns);
    const int last_row = first_row_ + Scores::kRows - 1;
    return !has_fast_path() | (last_row >= band_.queries) | (columns.end > band_.keys) |
           (columns.begin - last_row < band_.lowest) |
           (columns.end - 1 - first_row_ > band_.highest);
  }

  // Applies softcap, and gives its derivative.
  JAXATTN_INLINE Scores cap(Scores& scores) const {
    Scores slopes = {};
    if constexpr (kHasSoftcap) {
      Scores::for_each([&](int i, int j) {
        const float squashed = accurate_tanh(
            scores(i, j) * p_.scale * inverse_softcap_, [](float x) { return ptx::exp2(x); },
            [](float x) { return ptx::reciprocal(x); });
        scores(i, j) = squashed * p_.softcap;
        slopes(i, j) = ptx::fma(-squashed, squashed, 1.0f);
      });
    }
    return slopes;
  }

  // Calls visit(i, j, the score function's ScoreAndSlopes), for scores after `cap`.
  template <class Visit>
  JAXATTN_INLINE void evaluate_function(const Scores& scores, const ScoreOperands<kRows>& operands,
                                        Visit visit) const {
    operands.terms().template for_each<Scores>(
        p_, row_in_tile(), [&](int i, int j, const TermReader& terms) {
          visit(i, j, score_function(scores(i, j) * scale_after_cap(), terms));
        });
  }

  // Applies the score function, and multiplies the slopes from `cap` by its derivative.
  JAXATTN_INLINE void apply_function(Scores& scores, Scores& slopes,
                                     const ScoreOperands<kRows>& operands) const {
    if constexpr (kHasScoreFunction) {
      evaluate_function(scores, operands, [&](int i, int j, const ScoreAndSlopes& result) {
        scores(i, j) = result.score;
        slopes(i, j) = kHasSoftcap ? slopes(i, j) * result.score_slope : result.score_slope;
      });
    }
  }

  JAXATTN_INLINE void add_bias(Scores& scores, const ScoreOperands<kRows>& operands) const {
    operands.add_bias(p_, scores, row_in_tile(), scale_after_function());
  }

  JAXATTN_INLINE void hide_masked(Scores& scores, const ScoreOperands<kRows>& operands) const {
    operands.hide(p_, scores, row_in_tile());
  }

  // In a tile that is not on the band's edge, the logits are the scores times this factor. The
  // exponential's multiply-add applies it.
  JAXATTN_INLINE float inner_scale() const { return kHasBias ? 1.0f : scale_after_function(); }

  // Applies inner_scale, and hides what lies outside the band. It is right for any tile.
  JAXATTN_INLINE void finish_edge(Scores& scores, int tile) const {
    // Positions are relative to this lane's first score, so that they are compared with
    // compile-time constants.
    const int own_row = first_row_ + Scores::row(0);
    const int own_column = tile * Scores::kColumns + Scores::column(0);
    const int diagonal = ptx::opaque(own_row - own_column);
    JAXATTN_UNROLL
    for (int i = 0; i < Scores::kOwnRows; ++i) {
      const int begin = diagonal + band_.lowest + 8 * i;
      const int band_end = lesser(diagonal + band_.highest + 8 * i + 1, band_.keys - own_column);
      const int end = 8 * i < band_.queries - own_row ? band_end : 0;
      JAXATTN_UNROLL
      for (int j = 0; j < Scores::kOwnColumns; ++j) {
        const bool visible = (Scores::column_step(j) >= begin) & (Scores::column_step(j) < end);
        scores(i, j) = visible ? scores(i, j) * inner_scale() : negative_infinity();
      }
    }
  }

 private:
  static constexpr bool kByQueries = kRows == RowsAre::kQueries;

  JAXATTN_INLINE float scale_after_cap() const { return kHasSoftcap ? 1.0f : p_.scale; }
  JAXATTN_INLINE float scale_after_function() const {
    return kHasScoreFunction ? 1.0f : scale_after_cap();
  }
  JAXATTN_INLINE int row_in_tile() const {
    return u32(first_row_) % (kByQueries ? kQueryTile : kKeyTile);
  }

  // Inner tiles take the maximum before they scale, so the scale must keep the scores' order.
  JAXATTN_INLINE bool has_fast_path() const {
    return inner_scale() > 1e-30f && inner_scale() < 1e30f;
  }

  const Params& p_;
  Band band_;  // Its queries are the rows, and its keys the columns.
  int first_row_;
  float inverse_softcap_;
};

}  // namespace jaxattn
