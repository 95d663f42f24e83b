// The terms of the score and mask functions, for one tile of queries and one of keys. Vectors go
// through shared memory, where every score finds its own at a constant offset. A dense term would
// not fit there, so it is read from global memory, and shared memory holds only its address.
#pragma once

#include "cuda_ffi/kernels/function_ops.cuh"
#include "cuda_ffi/kernels/operand_tile.cuh"

namespace jaxattn {

// Compile-time properties of the term in slot kValue.
template <int kValue>
struct Slot {
  static constexpr int kNumber = kValue;
  static constexpr TermKind kKind = kTermTypes[kValue].kind;
  static constexpr Dtype kType = kTermTypes[kValue].dtype;
  static constexpr bool kInScore = kTermTypes[kValue].in_score;
  static constexpr bool kDifferentiable = kInScore && kType == Dtype::kFloat32;
  static constexpr bool kSumsOverKeys = kKind == TermKind::kQuery || kKind == TermKind::kDiagonal;

  // Its size in words, and its range of bytes, within TermTiles.
  static constexpr int kWords = kKind == TermKind::kQuery      ? kQueryTile
                                : kKind == TermKind::kKey      ? kKeyTile
                                : kKind == TermKind::kDiagonal ? kQueryTile + kKeyTile
                                                               : 4;
  static constexpr int kOffset = Slot<kValue - 1>::kEnd, kEnd = kOffset + 4 * kWords;
};

template <>
struct Slot<-1> {
  static constexpr int kEnd = 0;
};

// Calls visit(Slot<n>()) for each term.
template <int kFirst = 0, class Visit>
JAXATTN_INLINE void for_each_slot(Visit visit) {
  if constexpr (kFirst < kTerms) {
    visit(Slot<kFirst>());
    for_each_slot<kFirst + 1>(visit);
  }
}

// Where one head's terms start in global memory.
struct TermSource {
  char* data[kTerms + 1];

  JAXATTN_INLINE TermSource(const Params& p, const Example& example, int head) : data{} {
    JAXATTN_UNROLL
    for (int n = 0; n < kTerms; ++n) data[n] = p.terms[n].matrix(example, head).data;
  }
};

// A tile's diagonals are numbered from its last query's first key.
JAXATTN_INLINE int diagonal_in_tile(int query, int key) { return key - query + kQueryTile - 1; }

struct alignas(16) DenseTile {
  char* first;
  int last_query, last_key;  // Counted from the tile's own first.
};

// Gives the generated code the terms for one score. The score's position in the tile is (query +
// query_step, key + key_step), where the steps are compile-time constants.
struct TermReader {
  const Params& p;
  u32 base;
  int query, key, query_step, key_step;

  template <int kSlot>
  JAXATTN_INLINE auto read() const {
    if constexpr (Slot<kSlot>::kType == Dtype::kFloat32)
      return bit_cast<float>(bits<Slot<kSlot>>());
    else
      return static_cast<int>(bits<Slot<kSlot>>());
  }

  template <class Term>
  static JAXATTN_INLINE u32 load_global(const char* from) {
    if constexpr (Term::kType == Dtype::kBool)
      return ptx::load_global<u8>(from) != 0;
    else
      return ptx::load_global<u32>(from);
  }

 private:
  template <class Term>
  JAXATTN_INLINE u32 bits() const {
    const auto word = [&](int own, int step) {
      return ptx::load_shared<u32>(base + 4 * own + (Term::kOffset + 4 * step));
    };
    if constexpr (Term::kKind == TermKind::kHead) {
      return word(0, 0);
    } else if constexpr (Term::kKind == TermKind::kQuery) {
      return word(query, query_step);
    } else if constexpr (Term::kKind == TermKind::kKey) {
      return word(key, key_step);
    } else if constexpr (Term::kKind == TermKind::kDiagonal) {
      return word(key - query, diagonal_in_tile(query_step, key_step));
    } else {
      const auto tile = ptx::load_shared<DenseTile>(base + Term::kOffset);
      return load_global<Term>(matrix_at(tile.first, p.terms[Term::kNumber])
                                   .at(lesser(query + query_step, tile.last_query),
                                       lesser(key + key_step, tile.last_key)));
    }
  }
};

template <RowsAre kRows>
struct TermTiles {
  static constexpr int kBytes = Slot<kTerms - 1>::kEnd;

  u32 base;

  // Starts to load the tiles. Past the end of a term its last element is repeated, and the band
  // hides those scores.
  JAXATTN_INLINE void load(const Params& p, const TermSource& from, int first_query, int first_key,
                           bool for_mask) const {
    for_each_slot([&](auto slot) {
      using Term = decltype(slot);
      if (!(Term::kInScore || for_mask)) return;
      const Matrix term = matrix_at(from.data[Term::kNumber], p.terms[Term::kNumber]);
      const int own = ptx::prevent_hoisting(ptx::thread_index());
      if constexpr (Term::kKind == TermKind::kDense) {
        const DenseTile tile = {term.at(first_query, first_key), p.queries - 1 - first_query,
                                p.keys - 1 - first_key};
        if (own == 0) ptx::store_shared(base + Term::kOffset, tile);
      } else {
        JAXATTN_UNROLL
        for (int first = 0; first < Term::kWords; first += kThreads) {
          const int n = first + own;
          if (n >= Term::kWords) break;
          const char* source = element<Term::kKind>(p, term, first_query, first_key, n);
          if constexpr (Term::kType == Dtype::kBool)
            ptx::store_shared(base + Term::kOffset + 4 * n, TermReader::load_global<Term>(source));
          else
            ptx::copy_word_async(base + Term::kOffset + 4 * n, source);
        }
      }
    });
  }

  // Calls visit(i, j, its TermReader) for each of a thread's scores. The warp's rows start at
  // `first_row` of the tile's queries or keys.
  template <class Scores, class Visit>
  JAXATTN_INLINE void for_each(const Params& p, int first_row, Visit visit) const {
    const int lane = ptx::prevent_hoisting(ptx::thread_index()) % 32u;
    const int row = first_row + lane / 4, column = lane % 4 * 2;
    Scores::for_each([&](int i, int j) {
      if constexpr (kRows == RowsAre::kQueries)
        visit(i, j, TermReader{p, base, row, column, 8 * i, Scores::column_step(j)});
      else
        visit(i, j, TermReader{p, base, column, row, Scores::column_step(j), 8 * i});
    });
  }

 private:
  // Returns the address in global memory of the n-th word of a vector's tile.
  template <TermKind kKind>
  static JAXATTN_INLINE const char* element(const Params& p, Matrix term, int first_query,
                                            int first_key, int n) {
    if (kKind == TermKind::kQuery) return term.at(lesser(first_query + n, p.queries - 1), 0);
    if (kKind == TermKind::kKey) return term.at(0, lesser(first_key + n, p.keys - 1));
    if (kKind == TermKind::kHead) return term.data;
    const int distance = first_key - first_query + n - diagonal_in_tile(0, 0);
    return term.at(0, clamp(distance, 1 - p.queries, p.keys - 1));
  }
};

}  // namespace jaxattn
