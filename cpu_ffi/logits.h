// Turns a tile of scaled dot products into logits. Each option is a pass of its own over a tile
// that is in the cache, so a call pays only for those that it uses.
#pragma once

#include "common_ffi/dropout.h"
#include "common_ffi/softmax.h"
#include "cpu_ffi/functions.h"

namespace jaxattn::cpu {
namespace {

// How many of a tile's scores the masks and the segment ids leave visible.
enum class Visible { kNone, kSome, kAll };

// Computes the logits for one chunk of queries.
class Logits {
 public:
  Logits(const Params& p, const QueryChunk& chunk, ScoreFunction& score_function,
         MaskFunction& mask_function)
      : p_(p),
        chunk_(chunk),
        score_function_(score_function),
        mask_function_(mask_function),
        bias_(chunk.rows_of(p.bias)),
        mask_(chunk.rows_of(p.mask)),
        seeds_(chunk.rows_of(p.seeds)),
        query_segments_(p.query_segments.matrix(chunk.place.example)),
        key_segments_(p.key_segments.matrix(chunk.place.example)) {
    score_function.start(chunk);
    mask_function.start(chunk);
  }

  // Calls visit(tile, visible) for each block of rows that sees some of `keys` by position.
  template <class Visit>
  JAXATTN_INLINE void for_each_tile(Range keys, int block_rows, Visit visit) const {
    for (int row = 0, count; row < chunk_.valid_rows; row += count) {
      count = next_part(chunk_.valid_rows - row, block_rows);
      count = lesser(round_up(count, kRegisterTileRows), chunk_.valid_rows - row);
      Tile tile(chunk_, {row, row + count}, keys);
      if (tile.columns.empty()) continue;
      const bool is_hidden = (p_.query_segments && segments_differ(tile)) ||
                             (mask_function_ && !mask_function_.evaluate_tile(tile));
      visit(tile, is_hidden           ? Visible::kNone
                  : chunk_.needs_mask ? mask_visibility(tile)
                                      : Visible::kAll);
    }
  }

  // Prefetches the tile's part of an operand that is shaped like the bias.
  void prefetch(const Tile& tile, const Tensor& tensor, Dtype dtype, Prefetcher& to) const {
    const int width = byte_width(dtype);
    if (!tensor.row_stride || tensor.column_stride != width) return;
    const HeadRows rows = chunk_.rows_of(tensor);
    for (int row = tile.row_count - 1; row >= 0; --row) {
      const Range seen = tile.seen_by(row);
      const Matrix start = {rows.at(tile.rows[row], tile.first_key + seen.begin), 0, 0};
      to.add(start, {0, 1}, seen.size() * width);
    }
  }

  // With softcap, `slopes` (if given) receives its derivative.
  void apply(const Tile& tile, Visible visible, float* scores, float* slopes = nullptr) const {
    if (p_.softcap != 0) cap(tile, scores, slopes);
    if (score_function_) score_function_.apply(tile, scores);
    if (p_.bias) {
      combine(tile, bias_, p_.bias_dtype, p_.bias.column_stride, scores,
              [](Floats x, Floats bias) { return x + bias; });
    }
    if (visible == Visible::kSome) {
      combine(tile, mask_, Dtype::kBool, p_.mask.column_stride, scores,
              [](Floats x, Floats mask) { return hide(x, mask == 0.0f); });
    }
    if (mask_function_) mask_function_.hide(tile, scores);
    if (p_.query_segments) hide_other_segments(tile, scores);
    if (tile.on_diagonal || (tile.columns.begin | tile.columns.end) % kLanes)
      hide_edges(tile, scores);
  }

  // Calls visit(offset in the tile, the lanes that dropout keeps).
  template <class Visit>
  JAXATTN_INLINE void for_each_dropout_vector(const Tile tile, Visit visit) const {
    const u32 threshold = p_.dropout_threshold;
    const int group = lesser(p_.group_size(), tile.row_count);
    const Range columns = Tile::whole_vectors(tile.columns);
    for (int first = 0; first < group; ++first) {  // Rows that are `group` apart share a head.
      const QueryRow head = {0, tile.rows[first].head, {}};
      const u32 query_seed = load<u32>(seeds_.at(head, 0));
      const u32 key_seed = load<u32>(seeds_.at(head, 1));
      u32 key_codes[kKeyTile];
      for (int j = columns.begin; j < columns.end; j += kLanes) {
        const Words keys = bit_cast<Words>(count_from(tile.first_key + j));
        store(key_codes + j, position_code(key_seed, keys));
      }
      for (int row = first; row < tile.row_count; row += group) {
        const u32 query_code = position_code<u32>(query_seed, tile.rows[row].query);
        tile.for_each_vector(row, [&](int j, int at) {
          // The hash is symmetric in the two codes.
          visit(at, is_kept(load<Words>(key_codes + j), query_code, threshold));
        });
      }
    }
  }

 private:
  static JAXATTN_INLINE Floats hide(Floats x, Ints hidden) {
    return hidden ? splat(negative_infinity()) : x;
  }

  // Hides the lanes of each row's first and last vector that lie outside the keys it sees.
  static void hide_edges(const Tile tile, float* scores) {
    for (int row = 0; row < tile.row_count; ++row, scores += kScorePitch) {
      const Range seen = tile.seen_by(row);
      if (seen.empty()) continue;
      const int first = seen.begin & -kLanes, last = seen.end & -kLanes;
      if (first != seen.begin)
        store(scores + first, hide(load(scores + first), count_from(first) < seen.begin));
      if (last != seen.end)
        store(scores + last, hide(load(scores + last), count_from(last) >= seen.end));
    }
  }

  Visible mask_visibility(const Tile& tile) const {
    if (p_.mask.column_stride != 1) return Visible::kSome;
    const int rows = p_.mask.row_stride ? tile.row_count : lesser(p_.group_size(), tile.row_count);
    u8 any = 0, all = 1;
    for (int i = 0; i < rows && (all || !any); ++i) {
      const char* row = mask_.at(tile.rows[i], tile.first_key);
      for (int j = tile.columns.begin; j < tile.columns.end; ++j) {
        any |= row[j] != 0;
        all &= row[j] != 0;
      }
    }
    return all ? Visible::kAll : any ? Visible::kSome : Visible::kNone;
  }

  int query_segment(const QueryRow& row) const { return load<int>(query_segments_.row(row.query)); }

  // True only if no query of the tile shares a segment with a key, as between packed sequences.
  bool segments_differ(const Tile& tile) const {
    int lowest = query_segment(tile.rows[0]), highest = lowest;
    for (int i = 0; i < tile.row_count; ++i) {
      lowest = lesser(lowest, query_segment(tile.rows[i]));
      highest = greater(highest, query_segment(tile.rows[i]));
    }
    for (int j = tile.columns.begin; j < tile.columns.end; ++j) {
      const int id = load<int>(key_segments_.row(tile.first_key + j));
      if (lowest <= id && id <= highest) return false;
    }
    return true;
  }

  void cap(const Tile tile, float* scores, float* slopes) const {
    const float softcap = p_.softcap, inverse = 1.0f / softcap;
    tile.for_each_vector([&](int, int at) {
      const Floats squashed = accurate_tanh(load(scores + at) * inverse, exp2, reciprocal);
      store(scores + at, squashed * softcap);
      if (slopes) store(slopes + at, 1.0f - squashed * squashed);
    });
  }

  // scores = combined(scores, operand), for a bias or a mask.
  template <class Combine>
  void combine(const Tile tile, const HeadRows operand, Dtype dtype, i64 stride, float* scores,
               Combine combined) const {
    const int columns = p_.keys - tile.first_key;
    const bool floats = dtype == Dtype::kFloat32 && stride == sizeof(float);
    for (int row = 0; row < tile.row_count; ++row, scores += kScorePitch) {
      const char* from = operand.at(tile.rows[row], tile.first_key);
      const Range seen = tile.vectors_of(row);
      int j = seen.begin;
      for (const int end = floats ? lesser(seen.end, columns & -kLanes) : 0; j < end; j += kLanes)
        store(scores + j, combined(load(scores + j), load(from + j * sizeof(float))));
      for (; j < seen.end; j += kLanes) {
        const Floats x = load_elements(from + j * stride, dtype, stride, columns - j);
        store(scores + j, combined(load(scores + j), x));
      }
    }
  }

  void hide_other_segments(const Tile tile, float* scores) const {
    int ids[kKeyTile] = {};
    for (int j = tile.columns.begin; j < tile.columns.end; ++j)
      ids[j] = load<int>(key_segments_.row(tile.first_key + j));
    for (int row = 0; row < tile.row_count; ++row) {
      const int own = query_segment(tile.rows[row]);
      tile.for_each_vector(row, [&](int j, int at) {
        store(scores + at, hide(load(scores + at), load<Ints>(ids + j) != own));
      });
    }
  }

  const Params& p_;
  const QueryChunk& chunk_;
  ScoreFunction& score_function_;
  MaskFunction& mask_function_;
  const HeadRows bias_, mask_, seeds_;
  const Matrix query_segments_, key_segments_;
};

}  // namespace
}  // namespace jaxattn::cpu
