// Counts shared memory's bank conflicts.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "cuda_ffi/emulator/tensor_core.h"

namespace jaxattn::emulator {

// The addresses of one instruction across a warp.
using WarpAddresses = std::array<u32, kWarpSize>;
constexpr u32 kInactive = ~0u;

// Returns how many extra passes through shared memory an instruction needs. A pass moves 128 bytes,
// so wide accesses are served by half or quarter warps. Lanes that read the same word do not
// conflict.
inline int count_conflicts(const WarpAddresses& addresses, int bytes) {
  const int width = greater(bytes, 4), lanes_per_pass = 128 / width;
  int conflicts = 0;
  for (int first = 0; first < kWarpSize; first += lanes_per_pass) {
    u32 wanted[kWarpSize][kWarpSize];
    int depth[kWarpSize] = {}, deepest = 1;
    for (int lane = first; lane < first + lanes_per_pass; ++lane) {
      if (addresses[lane] == kInactive) continue;
      const u32 unit = addresses[lane] / width, bank = unit % lanes_per_pass;
      u32* const end = wanted[bank] + depth[bank];
      if (std::find(wanted[bank], end, unit) != end) continue;
      *end = unit;
      deepest = greater(deepest, ++depth[bank]);
    }
    conflicts += deepest - 1;
  }
  return conflicts;
}

// The emulator runs a warp's lanes one after another. This class regroups their accesses into
// instructions: each lane's n-th access from one call site belongs to the same instruction.
class WarpAccessLog {
 public:
  void record(const void* call_site, int lane, u32 address, int bytes) {
    auto site = std::find_if(sites_.begin(), sites_.end(),
                             [&](const Site& s) { return s.call_site == call_site; });
    if (site == sites_.end()) site = sites_.insert(site, {call_site, bytes, {}, {}});
    const size_t turn = site->turns[lane]++;
    if (turn == site->instructions.size()) site->instructions.emplace_back().fill(kInactive);
    site->instructions[turn][lane] = address;
  }

  // Call this only where the warp has converged.
  i64 take_conflicts() {
    i64 conflicts = 0;
    for (const Site& site : sites_) {
      for (const WarpAddresses& addresses : site.instructions)
        conflicts += count_conflicts(addresses, site.bytes);
    }
    sites_.clear();
    return conflicts;
  }

 private:
  struct Site {
    const void* call_site;
    int bytes;
    std::array<size_t, kWarpSize> turns;
    std::vector<WarpAddresses> instructions;
  };

  std::vector<Site> sites_;
};

}  // namespace jaxattn::emulator
