// Software prefetching. The processor's own prefetcher cannot follow a head's rows, because other
// heads lie between them, and it does nothing while a matrix product runs from the cache.
#pragma once

#include "common_ffi/visibility.h"
#include "cpu_ffi/stage.h"
#include "cpu_ffi/vector.h"

namespace jaxattn::cpu {
namespace {

constexpr int kCacheLine = 64;

JAXATTN_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

// Fetches operands into L2 a piece at a time, from inside the matrix products, so that memory and
// arithmetic overlap. It is a stack: what was added last is needed soonest.
class Prefetcher {
 public:
  static constexpr int kPieceBytes = 4 * kCacheLine;

  Prefetcher(const Params& p, int query_rows, Arena& arena)
      : multiply_adds_per_piece(prefetch_interval(p, query_rows)),
        stack_(arena.take<Request>(kCapacity)) {}

  JAXATTN_INLINE bool empty() const { return pending_ == 0; }
  void clear() { pending_ = 0; }

  JAXATTN_INLINE void add(Matrix matrix, Range rows, int row_bytes) {
    if (rows.empty() || row_bytes == 0) return;
    Request request = {matrix.row(rows.begin), matrix.row_stride, 0, row_bytes, rows.size()};
    if (matrix.row_stride == row_bytes) request = {request.row, 0, 0, rows.size() * row_bytes, 1};
    // A row that starts within a cache line may reach one line further.
    if ((reinterpret_cast<__UINTPTR_TYPE__>(request.row) | request.row_stride) % kCacheLine)
      request.row_bytes += kCacheLine - 1;
    stack_[++top_ % kCapacity] = request;
    pending_ = lesser(pending_ + 1, kCapacity);
  }

  // Starts fetching one piece, if any is left.
  JAXATTN_INLINE void step() {
    if (empty()) return;
    Request& request = stack_[top_ % kCapacity];
#pragma GCC unroll 4
    for (int line = 0; line < kPieceBytes; line += kCacheLine)
      prefetch_to_l2(request.row + request.offset + line);
    if ((request.offset += kPieceBytes) < request.row_bytes) return;
    request.offset = 0;
    request.row += request.row_stride;
    if (--request.rows == 0) --top_, --pending_;
  }

  const int multiply_adds_per_piece;

 private:
  static constexpr int kCapacity = 256;  // Beyond it, the oldest requests are overwritten.

  // Returns the number of multiply-adds between prefetches. A task must fetch rows + keys rows
  // during its rows * keys dot products. The upper limit keeps a long task fetching at the speed of
  // memory, so that what it needs next is not delayed.
  static int prefetch_interval(const Params& p, int rows) {
    const i64 floats = lesser(p.head_dim, kPieceBytes / 4);
    return static_cast<int>(lesser<i64>(floats * rows * p.keys / (rows + p.keys), 1024));
  }

  struct Request {
    const char* row;
    i64 row_stride;
    int offset, row_bytes, rows;
  };

  Request* const stack_;
  u32 top_ = 0;
  int pending_ = 0;
};

}  // namespace
}  // namespace jaxattn::cpu
