// Turns one dot product into a logit. Options that the kernel was not compiled for cost nothing.
#pragma once

#include "common_ffi/dropout.h"
#include "common_ffi/softmax.h"
#include "cuda_ffi/kernels/element.cuh"

namespace jaxattn {

JAXATTN_INLINE Band band_of(const Params& p, const Example& example) {
  return Band::of(p, example, [](const char* at) { return ptx::load_global<int>(at); });
}

// Word 0 of a head's seed is for queries, and word 1 for keys.
JAXATTN_INLINE u32 dropout_seed(const Params& p, const Example& example, int head, int word) {
  return kHasDropout ? ptx::load_global<u32>(p.seeds.matrix(example, head).at(0, word)) : 0;
}

template <bool kValue>
struct Flag {
  static constexpr bool kIsSet = kValue;
};

// The logits of one head of one example.
class Logits {
 public:
  struct Logit {
    float value, slope;  // The slope is softcap's derivative.
  };

  JAXATTN_INLINE Logits(const Params& p, const Band& band, const Example& example, int head)
      : p_(p),
        band_(band),
        bias_(p.bias.matrix(example, head)),
        mask_(p.mask.matrix(example, head)),
        query_segments_(p.query_segments.matrix(example)),
        key_segments_(p.key_segments.matrix(example)),
        inverse_softcap_(kHasSoftcap ? 1.0f / p.softcap : 0.0f) {}

  // Calls visit(on_edge), in one of two copies: only tiles on the band's edge compare positions.
  template <class Visit>
  JAXATTN_INLINE void for_tile(Range queries, Range keys, Visit visit) const {
    if (band_.sees_all(queries, keys))
      visit(Flag<false>());
    else
      visit(Flag<true>());
  }

  template <class OnEdge>
  JAXATTN_INLINE Logit at(OnEdge, int query, int key, float dot_product) const {
    Logit logit = {dot_product * p_.scale, 1.0f};
    if constexpr (kHasSoftcap) {
      const float squashed = accurate_tanh(
          logit.value * inverse_softcap_, [](float x) { return ptx::exp2(x); },
          [](float x) { return ptx::reciprocal(x); });
      logit = {squashed * p_.softcap, ptx::fma(-squashed, squashed, 1.0f)};
    }
    bool visible = true;
    if constexpr (OnEdge::kIsSet) {
      visible = band_.sees(query, key);
      query = lesser(query, p_.queries - 1);
      key = lesser(key, p_.keys - 1);
    }
    if constexpr (kHasBias)
      logit.value += to_float<kBiasDtype>(load_bits<kBiasDtype>(bias_.at(query, key)));
    if constexpr (kHasMask) visible &= ptx::load_global<u8>(mask_.at(query, key)) != 0;
    if constexpr (kHasSegments) {
      visible &= ptx::load_global<int>(query_segments_.row(query)) ==
                 ptx::load_global<int>(key_segments_.row(key));
    }
    if (!visible) logit.value = negative_infinity();
    return logit;
  }

 private:
  const Params& p_;
  Band band_;
  Matrix bias_, mask_, query_segments_, key_segments_;
  float inverse_softcap_;
};

}  // namespace jaxattn
