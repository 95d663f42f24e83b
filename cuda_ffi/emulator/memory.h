// Global and shared memory that throw where a GPU would fault or give an undefined result.
#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "common_ffi/call.h"
#include "cuda_ffi/emulator/fault.h"

namespace jaxattn::emulator {

// Fills uninitialised memory. Bytes of all ones are NaN in every floating type.
constexpr int kPoison = 0xff;

inline void check_global(const std::vector<Buffer>& buffers, const char* at, int bytes,
                         bool write) {
  const auto address = reinterpret_cast<uintptr_t>(at);
  if (address % bytes != 0) fault("misaligned ", bytes, "-byte access to global memory");
  for (const Buffer& buffer : buffers) {
    const uintptr_t offset = address - reinterpret_cast<uintptr_t>(buffer.data);
    if (offset >= buffer.bytes || buffer.bytes - offset < static_cast<size_t>(bytes)) continue;
    if (write && !buffer.writable) fault("write to the input ", buffer.name);
    return;
  }
  fault("out-of-bounds ", write ? "write" : "read", " of global memory");
}

// Records which thread accessed each word since the last barrier, so that a race is detected in
// whatever order the threads run.
class SharedMemory {
 public:
  SharedMemory(size_t bytes, size_t threads)
      : bytes_(bytes),
        words_(ceil_div<size_t>(bytes, 4)),
        proxy_fences_(threads),
        published_fences_(threads) {}

  void start_block() {
    std::fill(bytes_.begin(), bytes_.end(), static_cast<char>(kPoison));
    std::fill(words_.begin(), words_.end(), Word{});
  }

  void pass_barrier() {
    ++epoch_;
    published_fences_ = proxy_fences_;
  }

  void fence_async_proxy(int thread) { ++proxy_fences_[thread]; }

  void read(int thread, u32 address, void* to, int bytes) {
    for_each_word(address, bytes, [&](Word& word) {
      check_against(word.write, thread, address, "reads", "wrote");
      const bool other_reader = word.read.epoch == epoch_ && word.read.thread != thread;
      word.read = {epoch_, other_reader ? kSeveral : thread};
    });
    std::memcpy(to, &bytes_[address], bytes);
  }

  void write(int thread, u32 address, const void* from, int bytes) {
    begin_write(thread, address, bytes, false);
    std::memcpy(&bytes_[address], from, bytes);
  }

  // An asynchronous copy may land at any time from its start to its wait.
  void start_copy(int thread, u32 address, int bytes) { begin_write(thread, address, bytes, true); }

  void finish_copy(int thread, u32 address, const void* from, int bytes) {
    for (int i = 0; i < bytes / 4; ++i) words_[address / 4 + i].in_flight = false;
    write(thread, address, from, bytes);
  }

  // wgmma may read these 16 bytes at any time from its start to its wait.
  const u16* start_wgmma_read(u32 address) {
    for_each_word(address, kCopyBytes, [&](Word& word) {
      if (word.write.epoch == epoch_)
        fault("missing barrier: wgmma reads shared memory at ", address, ", which a thread wrote");
      if (word.write.epoch != 0 && published_fences_[word.write.thread] <= word.fences_at_write) {
        fault("missing proxy fence: wgmma reads shared memory at ", address, ", and thread ",
              word.write.thread, " has no fence between its write and the barrier");
      }
      ++word.wgmma_readers;
    });
    return reinterpret_cast<const u16*>(&bytes_[address]);
  }

  void finish_wgmma_read(u32 address) {
    for_each_word(address, kCopyBytes, [&](Word& word) {
      --word.wgmma_readers;
      word.read = {epoch_, kSeveral};
    });
  }

  static constexpr int kCopyBytes = 16;

 private:
  static constexpr int kSeveral = -1;

  struct Access {
    i64 epoch = 0;
    int thread = 0;
  };
  struct Word {
    Access write, read;
    i64 fences_at_write = 0;  // How many proxy fences its writer had passed.
    int wgmma_readers = 0;
    bool in_flight = false;
  };

  template <class Visit>
  void for_each_word(u32 address, int bytes, Visit visit) {
    if (address % bytes != 0)
      fault("misaligned ", bytes, "-byte access to shared memory at ", address);
    if (size_t{address} + bytes > bytes_.size()) {
      fault("out-of-bounds access to shared memory at ", address, " of ", bytes_.size(), " bytes");
    }
    for (u32 i = address / 4; i <= (address + bytes - 1) / 4; ++i) {
      if (words_[i].in_flight)
        fault("missing wait: a copy to shared memory at ", address, " is in flight");
      visit(words_[i]);
    }
  }

  void check_against(Access earlier, int thread, u32 address, const char* does,
                     const char* did) const {
    if (earlier.epoch == epoch_ && earlier.thread != thread) {
      fault("missing barrier: thread ", thread, ' ', does, " shared memory at ", address,
            ", which another ", did);
    }
  }

  void begin_write(int thread, u32 address, int bytes, bool in_flight) {
    for_each_word(address, bytes, [&](Word& word) {
      if (word.wgmma_readers > 0)
        fault("missing wgmma wait: shared memory at ", address, " is written while wgmma reads it");
      check_against(word.write, thread, address, "writes", "wrote");
      check_against(word.read, thread, address, "writes", "read");
      word.write = {epoch_, thread};
      word.fences_at_write = proxy_fences_[thread];
      word.in_flight = in_flight;
    });
  }

  std::vector<char> bytes_;
  std::vector<Word> words_;
  std::vector<i64> proxy_fences_, published_fences_;  // By thread: now, and at the last barrier.
  i64 epoch_ = 1;                                     // Counts barriers.
};

}  // namespace jaxattn::emulator
