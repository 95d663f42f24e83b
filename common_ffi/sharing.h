// Groups the (example, head) pairs that add into the same slice of the bias gradient. One task
// takes a whole group, in order, which keeps the sum deterministic and free of atomics.
#pragma once

#include "common_ffi/params.h"

namespace jaxattn {

// One head of one example.
struct Pair {
  Example example;
  int flat_example, head;
};

class BiasGroups {
 public:
  // `heads` is the number of query heads or of key heads, whichever the caller iterates over.
  JAXATTN_INLINE BiasGroups(const Params& p, int heads) : p_(p), heads_(heads) {}

  JAXATTN_INLINE int count() const { return p_.examples * heads_ / size(); }

  JAXATTN_INLINE int size() const {
    int members = shared(p_.bias_grad.head_stride) ? heads_ : 1;
    for (int axis = 0; axis < kMaxBatchRank; ++axis) {
      if (shared(p_.bias_grad.batch_stride[axis])) members *= p_.batch_shape[axis];
    }
    return members;
  }

  JAXATTN_INLINE Pair pair(int group, int member) const {
    const auto next_digit = [&](i64 stride, int extent) {
      const bool of_member = shared(stride);
      const int number = of_member ? member : group;
      member = of_member ? member / extent : member;
      group = of_member ? group : group / extent;
      return number % extent;
    };
    Pair result = {};
    result.head = next_digit(p_.bias_grad.head_stride, heads_);
    for (int axis = kMaxBatchRank - 1, place = 1; axis >= 0; --axis) {
      const int extent = p_.batch_shape[axis];
      if (extent > 1)
        result.example.index[axis] = next_digit(p_.bias_grad.batch_stride[axis], extent);
      result.flat_example += result.example.index[axis] * place;
      place *= extent;
    }
    return result;
  }

 private:
  JAXATTN_INLINE bool shared(i64 stride) const { return p_.bias_grad && stride == 0; }

  const Params& p_;
  int heads_;
};

}  // namespace jaxattn
