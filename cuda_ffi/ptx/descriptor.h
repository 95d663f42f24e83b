// How wgmma finds an operand in shared memory. The GPU's and the emulator's PTX headers share it.
#pragma once

#include "common_ffi/base.h"

namespace jaxattn {

using u64 = unsigned long long;

// Which of an operand's indices is contiguous in memory: the one that the product sums over (K), or
// the one that it keeps (M or N).
enum class Major { kK, kMN };

// The layout of 16-bit matrices with the 128-byte swizzle. A matrix is cut into panels of 64
// columns, which are stored one after another. Within each row of a panel, the number of a 16-byte
// chunk is XORed with the row's number modulo 8. The matrix must start at a multiple of 1024 bytes.
template <int kRows>
struct SwizzledLayout {
  static constexpr int kPanelColumns = 64, kRowBytes = 128, kPanelBytes = kRows * kRowBytes;

  // offset(a) + offset(b) equals offset(a + b) if one of the two is whole panels and a multiple of
  // 8 rows.
  static JAXATTN_INLINE constexpr u32 offset(u32 row, u32 column) {
    return column / kPanelColumns * kPanelBytes + row * kRowBytes +
           (column % kPanelColumns * 2 ^ row % 8 * 16);
  }
};

// A matrix descriptor for an operand that is 16 deep. Addresses and strides count 16 bytes.
template <Major kMajor>
struct Descriptor {
  u32 low;  // The start address in bits 0 to 13, and the leading byte offset in bits 16 to 29.

  // For the part at `address` of a matrix with SwizzledLayout<kRows>. kWidth is the part's M or N.
  template <int kRows, int kWidth>
  static JAXATTN_INLINE Descriptor of(u32 address) {
    using Layout = SwizzledLayout<kRows>;
    // The leading offset is the step to the next panel, which only a wide MN-major operand takes.
    // The hardware ignores it otherwise, and these values then match CuTe's.
    constexpr u32 kLeadingOffset = kMajor == Major::kK              ? 1
                                   : kWidth > Layout::kPanelColumns ? Layout::kPanelBytes / 16
                                                                    : 0;
    return {(address & 0x3ffffu) / 16 | kLeadingOffset << 16};
  }

  // Moves on by 16 along K, `steps` times.
  template <int kRows>
  JAXATTN_INLINE Descriptor advanced(int steps) const {
    const u32 depth = 16 * steps;
    using Layout = SwizzledLayout<kRows>;
    return {low + (kMajor == Major::kK ? Layout::offset(0, depth) : Layout::offset(depth, 0)) / 16};
  }

  JAXATTN_INLINE u64 bits() const {
    constexpr u64 kStrideOffset = 8 * 128 / 16;  // The step to the next 8 rows.
    constexpr u64 kSwizzle128 = 1;
    return low | kStrideOffset << 32 | kSwizzle128 << 62;
  }
};

}  // namespace jaxattn
