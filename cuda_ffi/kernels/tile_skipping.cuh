// Finds the tiles that a mask, segment ids or a mask function hide entirely, which are skipped, and
// those that are entirely visible, which need no masking. A block owns one tile of queries
// (forward) or keys (backward), and scans the other side's tiles 32 at a time. Every thread of the
// block must call these functions.
#pragma once

#include "cuda_ffi/kernels/score_operands.cuh"

namespace jaxattn {

constexpr bool kScansOperands = kHasMask || kHasSegments;
constexpr bool kSkipsTiles = kScansOperands || kHasMaskFunction;
constexpr int kRunTiles = 32;
constexpr int kScanBytes = kScansOperands ? kThreads / 32 * 16 : 0;  // At the end of shared memory.

// A range of consecutive tiles, and the result of scanning them. Bit n of each word is for tile
// `tiles.begin + n`.
struct TileRun {
  Range tiles;
  u32 visible = 0;  // It may have a visible score.
  u32 masked = 0;   // The mask or the segment ids may hide a score.
  u32 partial = 0;  // The mask function decides which scores are visible.

  // Returns the first visible tile from this one on, or `tiles.end`.
  JAXATTN_INLINE int next_visible(int tile) const {
    if constexpr (!kSkipsTiles) return tile;
    const u32 rest = tile < tiles.end ? visible >> (tile - tiles.begin) : 0;
    return rest ? tile + ptx::lowest_bit(rest) : tiles.end;
  }

  JAXATTN_INLINE bool is_visible(int tile) const {
    return tile >= tiles.begin && tile < tiles.end && next_visible(tile) == tile;
  }

  JAXATTN_INLINE Masking masking(int tile) const {
    return {kScansOperands && (masked >> (tile - tiles.begin) & 1),
            kHasMaskFunction && (partial >> (tile - tiles.begin) & 1)};
  }
};

// Calls visit(range) for runs of tiles that are short enough to be scanned at once.
template <class Visit>
JAXATTN_INLINE void for_each_run(Range tiles, Visit visit) {
  if constexpr (kSkipsTiles) {
    JAXATTN_NO_UNROLL
    for (int first = tiles.begin; first < tiles.end; first += kRunTiles)
      visit(Range{first, lesser(first + kRunTiles, tiles.end)});
  } else {
    visit(tiles);
  }
}

// The block's threads share the chunks, and call visit(row, column, chunk) at least once for each.
template <int kWidth, class Visit>
JAXATTN_INLINE void for_each_chunk(const Submatrix<kWidth>& from, Visit visit) {
  constexpr int kChunkColumns = 16 / kWidth;
  const int last_chunk = (from.columns - 1) / kChunkColumns;
  const int shift = ptx::bit_length(last_chunk), count = from.rows << shift;
  const auto column_of = [&](int n) {
    return lesser(n & ((1 << shift) - 1), last_chunk) * kChunkColumns;
  };
  const int thread = ptx::prevent_hoisting(ptx::thread_index());
  if (!from.has_vectors()) {
    JAXATTN_NO_UNROLL
    for (int n = thread; n < count; n += kThreads)
      visit(n >> shift, column_of(n), from.gather(n >> shift, column_of(n)));
    return;
  }
  constexpr int kLoadsInFlight = 4;
  JAXATTN_NO_UNROLL
  for (int first = thread; first < count; first += kLoadsInFlight * kThreads) {
    JAXATTN_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int n = first + i * kThreads < count ? first + i * kThreads : first;
      visit(n >> shift, column_of(n),
            ptx::load_global<Chunk>(from.vector_at(n >> shift, column_of(n))));
    }
  }
}

// What a scan has found, with one bit for each tile as in TileRun: whether the mask shows some
// score, whether the segment ids may show one, and whether either may hide one.
struct alignas(16) ScanResult {
  u32 mask_shows, segments_show, hides;

  JAXATTN_INLINE void add(const ScanResult& other) {
    mask_shows |= other.mask_shows;
    segments_show |= other.segments_show;
    hides |= other.hides;
  }

  JAXATTN_INLINE void combine_over_block() {
    JAXATTN_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      add({kHasMask ? shuffle_bits(mask_shows, distance) : 0,
           kHasSegments ? shuffle_bits(segments_show, distance) : 0,
           shuffle_bits(hides, distance)});
    }
    constexpr u32 kFirst = kSharedBytes - kScanBytes;
    ptx::sync_block();  // Slower warps may still be reading the last scan's result.
    const u32 thread = ptx::prevent_hoisting(ptx::thread_index());
    if (thread % 32 == 0) ptx::store_shared(kFirst + thread / 32 * 16, *this);
    ptx::sync_block();
    JAXATTN_UNROLL
    for (u32 at = kFirst; at < kSharedBytes; at += 16) add(ptx::load_shared<ScanResult>(at));
  }
};

template <RowsAre kOwned>
class TileScanner {
 public:
  JAXATTN_INLINE TileScanner(const Params& p, const OperandSource& from, int own_tile)
      : p_(p),
        from_(from),
        own_(tile_range(ptx::prevent_hoisting(own_tile), kOwnTile) &
             Range{0, kByQueries ? p.queries : p.keys}) {}

  // Returns a subrange of `tiles` outside which no segment id matches. It takes one scan, however
  // long a row of packed sequences is.
  JAXATTN_INLINE Range narrowed(Range tiles) const {
    if constexpr (kHasSegments) {
      if (tiles.size() <= kRunTiles) return tiles;
      // Here, a bit stands for 2^shift tiles.
      const int shift = ptx::bit_length((tiles.size() - 1) / kRunTiles);
      ScanResult found = {};
      scan_segments(tiles, shift, found);
      found.combine_over_block();
      const u32 bits = ptx::warp_uniform(found.segments_show);
      if (bits == 0) return {0, 0};
      return tiles & Range{tiles.begin + (ptx::lowest_bit(bits) << shift),
                           tiles.begin + (ptx::bit_length(bits) << shift)};
    }
    return tiles;
  }

  // If the kernel skips tiles at all, `tiles` must hold at most kRunTiles.
  JAXATTN_INLINE TileRun scan(Range tiles) const {
    if (!kSkipsTiles || tiles.empty()) return {tiles};
    TileRun run = {tiles, ~0u};
    if constexpr (kHasMaskFunction) {
      run = look_up_blocks(tiles);
      if (run.visible == 0) return run;
    }
    if constexpr (kScansOperands) {
      ScanResult found = {};
      if constexpr (kHasMask) scan_mask(tiles, found);
      if constexpr (kHasSegments) scan_segments(tiles, 0, found);
      found.combine_over_block();
      const u32 visible =
          (kHasMask ? found.mask_shows : ~0u) & (kHasSegments ? found.segments_show : ~0u);
      run.visible &= ptx::warp_uniform(visible);
      run.masked = ptx::warp_uniform(found.hides);
    }
    return run;
  }

  // Whether a scan can differ between the heads of one example.
  static JAXATTN_INLINE bool depends_on_head(const Params& p) {
    return (kHasMask && p.mask.head_stride != 0) || (kHasMaskFunction && p.blocks.head_stride != 0);
  }

 private:
  static constexpr bool kByQueries = kOwned == RowsAre::kQueries;
  static constexpr int kOwnTile = kByQueries ? kQueryTile : kKeyTile;
  static constexpr u32 kOtherTile = kByQueries ? kKeyTile : kQueryTile;

  JAXATTN_INLINE Range positions_of(Range tiles) const {
    return {tiles.begin * int{kOtherTile},
            lesser<int>(tiles.end * kOtherTile, kByQueries ? p_.keys : p_.queries)};
  }

  // Each tile lies within one of the mask function's blocks. In every warp, a lane reads one state.
  JAXATTN_INLINE TileRun look_up_blocks(Range tiles) const {
    static_assert(kMaskBlock % kQueryTile == 0 && kMaskBlock % kKeyTile == 0);
    const int lane = ptx::prevent_hoisting(ptx::thread_index()) % 32u;
    const int own = u32(own_.begin) / kMaskBlock;
    const int other = (tiles.begin + lane) * kOtherTile / kMaskBlock;
    const Matrix states = matrix_at(from_.blocks, p_.blocks);
    const char* at = kByQueries ? states.at(own, other) : states.at(other, own);
    const int state = lane < tiles.size() ? ptx::load_global<int>(at) : kHiddenBlock;
    u32 visible = u32{state != kHiddenBlock} << lane, partial = u32{state == kPartialBlock} << lane;
    JAXATTN_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      visible |= shuffle_bits(visible, distance);
      partial |= shuffle_bits(partial, distance);
    }
    return {tiles, ptx::warp_uniform(visible), 0, ptx::warp_uniform(partial)};
  }

  JAXATTN_INLINE void scan_mask(Range tiles, ScanResult& found) const {
    const Range others = positions_of(tiles);
    const Submatrix<1> mask(matrix_at(from_.mask, p_.mask), kByQueries ? own_ : others,
                            kByQueries ? others : own_);
    // A mask that is the same for all queries gives one answer for all their tiles.
    const u32 bit = !kByQueries && p_.mask.row_stride == 0 ? ~0u >> (kRunTiles - tiles.size()) : 1;
    for_each_chunk(mask, [&](int query, int key, const Chunk& chunk) {
      u32 true_bytes = 0, false_bytes = 0;
      JAXATTN_UNROLL
      for (const u32 word : chunk.word) {
        true_bytes |= word;
        false_bytes |= (word - 0x01010101u) & ~word & 0x80808080u;  // Not 0 if any byte is 0.
      }
      const u32 own = bit << (kByQueries ? key : query) / kOtherTile;
      found.add({true_bytes ? own : 0, 0, false_bytes ? own : 0});
    });
  }

  // An id can match only if it lies between the block's own lowest and highest. In packed
  // sequences, whose ids count up, every such id does match.
  JAXATTN_INLINE void scan_segments(Range tiles, int shift, ScanResult& found) const {
    const auto queries = [&](Range range) {
      return segment_ids(from_.query_segments, p_.query_segments, range);
    };
    const auto keys = [&](Range range) {
      return segment_ids(from_.key_segments, p_.key_segments, range);
    };
    const Submatrix<4> own = kByQueries ? queries(own_) : keys(own_);
    const int lane = ptx::prevent_hoisting(ptx::thread_index()) % 32u;
    int lowest = 0x7fffffff, highest = -lowest - 1;
    JAXATTN_UNROLL
    for (int first = 0; first < kOwnTile; first += 32) {
      const int id = ptx::load_global<int>(own.matrix.at(0, lesser(first + lane, own.columns - 1)));
      lowest = lesser(lowest, id), highest = greater(highest, id);
    }
    JAXATTN_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      lowest = lesser<int>(lowest, shuffle_bits(lowest, distance));
      highest = greater<int>(highest, shuffle_bits(highest, distance));
    }
    const Range others = positions_of(tiles);
    for_each_chunk(kByQueries ? keys(others) : queries(others),
                   [&](int, int position, const Chunk& ids) {
                     bool may_match = false, may_differ = lowest != highest;
                     JAXATTN_UNROLL
                     for (const int id : ids.word) {
                       may_match |= (id >= lowest) & (id <= highest);
                       may_differ |= id != lowest;
                     }
                     const u32 bit = 1u << (position / kOtherTile >> shift);
                     found.add({0, may_match ? bit : 0, may_differ ? bit : 0});
                   });
  }

  const Params& p_;
  OperandSource from_;
  Range own_;
};

}  // namespace jaxattn
