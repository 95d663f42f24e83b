// Loops that run at one core's limits, for limits.py. Each returns a number so that it is not
// optimised away.
#include "cpu_ffi/prefetch.h"

using namespace jaxattn;
using namespace jaxattn::cpu;

// Performs about `flops` operations, in enough independent chains to fill the multiply-add units.
extern "C" float multiply_add(i64 flops, float factor) {
  constexpr int kChains = kRegisters * 3 / 4;
  Floats chains[kChains], total = {};
  for (int i = 0; i < kChains; ++i) chains[i] = splat(i);
  for (i64 done = 0; done < flops; done += 2 * kChains * kLanes) {
#pragma GCC unroll 24
    for (Floats& x : chains) x = x * factor + factor;
  }
  for (const Floats& x : chains) total += x;
  return total[0];
}

// Reads one float of each cache line.
extern "C" float read_memory(const char* data, i64 bytes) {
  constexpr int kBytesAhead = 8192;
  float total = 0;
  for (i64 i = 0; i < bytes; i += kCacheLine) {
    prefetch_to_l2(data + lesser(i + kBytesAhead, bytes));
    total += load<float>(data + i);
  }
  return total;
}
