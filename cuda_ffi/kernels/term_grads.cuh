// The gradients of a score function's terms, for each example and head. A block owns one head, or
// one of p.term_grad_splits shares of its key tiles, so its sums for a key are complete. Its sums
// for a query or a diagonal are partial: it keeps them in scratch, and a final kernel adds them in
// order.
#pragma once

#include "cuda_ffi/kernels/logit_grads.cuh"

namespace jaxattn {

JAXATTN_INLINE int length_of(const Params& p, TermKind kind) {
  return kind == TermKind::kQuery ? p.queries : p.queries + p.keys - 1;
}

// Returns a block's partial sums for one term. Scratch is [terms that need it, (example, head)
// pairs, splits, queries + keys] floats.
JAXATTN_INLINE char* partial_term_grad(const Params& p, int slot, int pair, int split) {
  int earlier = 0;
  for_each_slot([&](auto other) {
    using Term = decltype(other);
    if constexpr (Term::kDifferentiable && Term::kSumsOverKeys)
      earlier += Term::kNumber < slot && p.term_grads[Term::kNumber];
  });
  const i64 vector = (i64{earlier} * p.examples * p.heads + pair) * p.term_grad_splits + split;
  return p.term_grad_parts.data + vector * (p.queries + p.keys) * sizeof(float);
}

// Calls visit(Slot<n>()) for each term whose gradient this call wants.
template <class Visit>
JAXATTN_INLINE void for_each_wanted_slot(const Params& p, Visit visit) {
  for_each_slot([&](auto slot) {
    if constexpr (decltype(slot)::kDifferentiable) {
      if (p.term_grads[decltype(slot)::kNumber]) visit(slot);
    }
  });
}

// A tile of one term's gradient in shared memory, queries by keys, from which threads take sums
// that cross the warps. A barrier must come between `store` and these.
struct TermGradTile {
  static constexpr int kPitch = kKeyTile + 4;  // In floats. The padding avoids bank conflicts.
  // A short diagonal is read past its ends, into a margin before the first row or after the last.
  static constexpr int kMargin = kQueryTile, kBytes = 4 * (kQueryTile * kPitch + 2 * kMargin);
  // It reuses the shared memory in which the main kernel keeps the gradient of the scores.
  static_assert(!kHasTermGradTile || kScoreGradOffset + kBytes <= kExchangeOffset);

  static JAXATTN_INLINE void store(const Scores& grads, int warp) {
    if (dim_split_of(warp) != 0) return;
    const u32 own = at(Scores::column(0), key_row_of(warp) + Scores::row(0));
    Scores::for_each([&](int i, int j) {
      ptx::store_shared(own + 4 * (Scores::column_step(j) * kPitch + 8 * i), grads(i, j));
    });
  }

  // A quad of lanes takes each query.
  static JAXATTN_INLINE void add_to_queries(const Params& p, char* sums, int first_query) {
    JAXATTN_NO_UNROLL
    for (int query = ptx::thread_index() / 4; query < kQueryTile; query += kThreads / 4) {
      const u32 own = at(query, lane_in_quad());
      float sum = 0.0f;
      JAXATTN_UNROLL
      for (int key = 0; key < kKeyTile; key += 4) sum += ptx::load_shared<float>(own + 4 * key);
      sum = sum_over_lanes<4>(sum);
      if (lane_in_quad() == 0 && first_query + query < p.queries)
        add_to(sums, first_query + query, sum);
    }
  }

  // A thread takes each diagonal.
  static JAXATTN_INLINE void add_to_diagonals(const Params& p, char* sums, int first_query,
                                              int first_key) {
    JAXATTN_NO_UNROLL
    for (int n = ptx::thread_index(); n < kQueryTile + kKeyTile - 1; n += kThreads) {
      const int distance = n - diagonal_in_tile(0, 0);  // The key's place minus the query's.
      const u32 own = at(0, distance);
      float sum = 0.0f;
      JAXATTN_UNROLL
      for (int query = 0; query < kQueryTile; ++query) {
        const float x = ptx::load_shared<float>(own + 4 * query * (kPitch + 1));
        if (u32(query + distance) < kKeyTile) sum += x;
      }
      const int diagonal = first_key - first_query + distance + p.queries - 1;
      if (diagonal >= 0 && diagonal < length_of(p, TermKind::kDiagonal))
        add_to(sums, diagonal, sum);
    }
  }

 private:
  static JAXATTN_INLINE u32 at(int query, int key) {
    return kScoreGradOffset + 4 * (kMargin + query * kPitch + key);
  }

  static JAXATTN_INLINE void add_to(char* sums, i64 index, float x) {
    ptx::store_global(sums + 4 * index, ptx::load_global<float>(sums + 4 * index) + x);
  }
};

// The gradients of all the wanted terms, from one tile of keys.
class KeyTileTermGrads {
 public:
  JAXATTN_INLINE KeyTileTermGrads(const Params& p, const Pair& pair, int split, int key_tile)
      : p_(p), pair_(pair), split_(split), first_key_(key_tile * kKeyTile), warp_(warp_index()) {
    // Hidden tiles are never visited, so a dense gradient starts as zeros.
    for_each_wanted_slot(p, [&](auto slot) {
      if constexpr (decltype(slot)::kKind == TermKind::kDense) {
        JAXATTN_NO_UNROLL
        for (int query = 0; query < p.queries; query += kQueryTile)
          store_score_grads(p, warp_, {}, result(slot), first_key_, query);
      }
    });
  }

  JAXATTN_INLINE void add(const LogitGrads& tile) {
    const int first_query = tile.query_tile * kQueryTile;
    bool tile_in_use = false;
    for_each_wanted_slot(p_, [&](auto slot) {
      using Term = decltype(slot);
      Scores grads;
      tile.logits.evaluate_function(
          tile.capped_scores, tile.operands, [&](int i, int j, const ScoreAndSlopes& function) {
            grads(i, j) = times_slope(tile.grads(i, j), function.term_slopes[Term::kNumber]);
          });
      if constexpr (Term::kKind == TermKind::kDense) {
        store_score_grads(p_, warp_, grads, result(slot), first_key_, first_query);
      } else if constexpr (!Term::kSumsOverKeys) {
        Scores::for_each([&](int i, int j) { key_sums_[Term::kNumber][i] += grads(i, j); });
      } else {
        if (tile_in_use) ptx::sync_block();
        tile_in_use = true;
        TermGradTile::store(grads, warp_);
        ptx::sync_block();
        const int flat_pair = pair_.flat_example * p_.heads + pair_.head;
        char* sums = partial_term_grad(p_, Term::kNumber, flat_pair, split_);
        if constexpr (Term::kKind == TermKind::kQuery)
          TermGradTile::add_to_queries(p_, sums, first_query);
        else
          TermGradTile::add_to_diagonals(p_, sums, first_query, first_key_);
      }
    });
  }

  // A per-head term also gets one sum for each key here, and the caller adds those up.
  JAXATTN_INLINE void store_key_sums() const {
    for_each_wanted_slot(p_, [&](auto slot) {
      using Term = decltype(slot);
      if constexpr (Term::kKind == TermKind::kHead || Term::kKind == TermKind::kKey) {
        JAXATTN_UNROLL
        for (int i = 0; i < Scores::kOwnRows; ++i) {
          const float sum = sum_over_lanes<4>(key_sums_[Term::kNumber][i]);
          const int key = first_key_ + key_row_of(warp_) + Scores::row(i);
          if (key < p_.keys && dim_split_of(warp_) == 0 && lane_in_quad() == 0)
            ptx::store_global(result(slot).at(0, key), sum);
        }
      }
    });
  }

 private:
  template <class Term>
  JAXATTN_INLINE Matrix result(Term) const {
    return p_.term_grads[Term::kNumber].matrix(pair_.example, pair_.head);
  }

  const Params& p_;
  const Pair& pair_;
  int split_, first_key_, warp_;
  float key_sums_[kMaxTermGrads][Scores::kOwnRows] = {};
};

JAXATTN_KERNEL(attention_term_grads, kThreads) {
  const int flat_pair = ptx::block_index() / p.term_grad_splits;
  const int split = ptx::block_index() % p.term_grad_splits;
  if (flat_pair >= p.examples * p.heads) return;
  const Pair pair = {p.example(flat_pair / p.heads), flat_pair / p.heads, flat_pair % p.heads};
  for_each_wanted_slot(p, [&](auto slot) {
    using Term = decltype(slot);
    if constexpr (Term::kSumsOverKeys) {
      char* sums = partial_term_grad(p, Term::kNumber, flat_pair, split);
      for (i64 n = ptx::thread_index(); n < length_of(p, Term::kKind); n += kThreads)
        ptx::store_global(sums + 4 * n, 0.0f);
    }
  });
  const Range query_tiles = Range{0, p.queries}.tiles(kQueryTile);
  for (int tile = split; tile < ceil_div(p.keys, kKeyTile); tile += p.term_grad_splits) {
    KeyTileTermGrads grads(p, pair, split, tile);
    for_each_logit_grad(p, pair, tile, query_tiles, [&](const LogitGrads& own) { grads.add(own); });
    grads.store_key_sums();
  }
}

// A thread adds the splits' sums for one query and one diagonal.
JAXATTN_KERNEL(attention_term_sums, kThreads) {
  const int pieces = ceil_div<i64>(length_of(p, TermKind::kDiagonal), kThreads);
  const int pair = ptx::block_index() / pieces;
  const i64 n = i64{ptx::block_index() % pieces} * kThreads + ptx::thread_index();
  if (pair >= p.examples * p.heads) return;
  for_each_wanted_slot(p, [&](auto slot) {
    using Term = decltype(slot);
    if constexpr (Term::kSumsOverKeys) {
      if (n >= length_of(p, Term::kKind)) return;
      float sum = 0.0f;
      for (int split = 0; split < p.term_grad_splits; ++split)
        sum += ptx::load_global<float>(partial_term_grad(p, Term::kNumber, pair, split) + 4 * n);
      const Matrix to =
          p.term_grads[Term::kNumber].matrix(p.example(pair / p.heads), pair % p.heads);
      ptx::store_global(Term::kKind == TermKind::kQuery ? to.at(n, 0) : to.at(0, n + 1 - p.queries),
                        sum);
    }
  });
}

}  // namespace jaxattn
