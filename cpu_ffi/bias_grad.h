// Writes a chunk's rows of the bias gradient. A per-example gradient is as large as the scores, so
// each element is written once, without zeroing it first, unless several scores add into it.
#pragma once

#include "cpu_ffi/tile.h"

namespace jaxattn::cpu {
namespace {

class BiasGrad {
 public:
  BiasGrad(const Params& p, const QueryChunk& chunk)
      : chunk_(chunk),
        to_(chunk.rows_of(p.bias_grad)),
        keys_(p.keys),
        summed_(bias_grad_is_summed(p)) {}

  // Zeroes the gradient for the keys that lengths, causality or the window hide from each row.
  void clear_unseen() const {
    for (int i = 0; !summed_ && i < chunk_.place.rows; ++i) {
      const QueryRow& row = chunk_.rows[i];
      clear(row, {0, row.keys.begin});
      clear(row, {row.keys.end, keys_});
    }
  }

  // Zeroes a tile that the mask or the segment ids hide.
  void clear(const Tile& tile) const {
    for (int row = 0; !summed_ && row < tile.row_count; ++row) {
      const Range seen = tile.seen_by(row);
      clear(tile.rows[row], {tile.first_key + seen.begin, tile.first_key + seen.end});
    }
  }

  void add(const Tile tile, const float* grads) const {
    for (int row = 0; row < tile.row_count; ++row, grads += kScorePitch) {
      const Range seen = tile.seen_by(row);
      auto* __restrict to = reinterpret_cast<float*>(to_.at(tile.rows[row], tile.first_key));
      if (summed_) {
        for (int j = seen.begin; j < seen.end; ++j) to[j] += grads[j];
      } else {
        __builtin_memcpy(to + seen.begin, grads + seen.begin, sizeof(float) * seen.size());
      }
    }
  }

 private:
  void clear(const QueryRow& row, Range keys) const {
    if (!keys.empty()) fill_zero(to_.at(row, keys.begin), sizeof(float) * keys.size());
  }

  const QueryChunk& chunk_;
  const HeadRows to_;
  const int keys_;
  const bool summed_;
};

}  // namespace
}  // namespace jaxattn::cpu
