#include "cuda_ffi/emulator/wgmma_queue.h"

#include <algorithm>
#include <utility>

namespace jaxattn::emulator {
namespace {

template <class Item, class Visit>
void remove_finished(std::vector<Item>& items, i64 groups, Visit visit) {
  const auto finished = [groups](const Item& item) { return item.group < groups; };
  for (const Item& item : items) {
    if (finished(item)) visit(item);
  }
  items.erase(std::remove_if(items.begin(), items.end(), finished), items.end());
}

}  // namespace

void WgmmaQueue::pin(int lane, void* registers, size_t bytes) {
  Registers pinned = {static_cast<u32*>(registers), std::vector<u32>(bytes / 4)};
  std::memcpy(pinned.values.data(), registers, bytes);
  lanes_[lane].pinned.push_back(std::move(pinned));
}

void WgmmaQueue::set_operands(int lane, const Wgmma& instruction, WgmmaRegisters registers) {
  lanes_[lane].instruction = instruction;
  lanes_[lane].operands = registers;
}

void WgmmaQueue::check_readable(int lane, const u32* registers, size_t count) const {
  for (const Registers& run : lanes_[lane].inputs) {
    if (run.overlaps(registers, count))
      fault("missing wgmma wait: an operand's registers were stored while it was in flight");
  }
}

void WgmmaQueue::fence() {
  record(1);
  for (Lane& lane : lanes_) lane.fenced = std::exchange(lane.pinned, {});
}

int WgmmaQueue::start(int warp_in_group, SharedMemory& shared) {
  const Wgmma& instruction = lanes_[0].instruction;
  WgmmaRegisters registers[kWarpSize];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const Wgmma& own = lanes_[lane].instruction;
    if (own.a.descriptor != instruction.a.descriptor ||
        own.b.descriptor != instruction.b.descriptor || own.accumulate != instruction.accumulate)
      fault("divergent wgmma: the lanes of a warp give different operands");
    registers[lane] = lanes_[lane].take_operands(open_group_);
  }
  record(instruction.a.descriptor);
  record(instruction.b.descriptor);
  record(2 * instruction.columns + instruction.accumulate);
  const auto read = [&](u32 address) {
    chunks_.push_back({address - kSharedBase, open_group_});
    return shared.start_wgmma_read(chunks_.back().address);
  };
  multiply_accumulate(instruction, warp_in_group, read, registers);
  return instruction.columns / 8;
}

void WgmmaQueue::commit() {
  record(2);
  ++open_group_;
}

void WgmmaQueue::wait(int pending, SharedMemory& shared) {
  record(3 + pending);
  const i64 groups = open_group_ - pending;
  for (Lane& lane : lanes_) lane.deliver(groups);
  remove_finished(chunks_, groups, [&](Chunk chunk) { shared.finish_wgmma_read(chunk.address); });
}

void WgmmaQueue::Lane::require_fenced(const u32* first, size_t count) const {
  for (const Registers& run : fenced) {
    if (run.first <= first && first + count <= run.first + run.values.size() &&
        std::memcmp(first, &run.values[first - run.first], 4 * count) == 0)
      return;
  }
  fault(
      "missing wgmma fence: a product takes registers that were set after the last fence, or "
      "not named in it");
}

void WgmmaQueue::Lane::require_untouched() const {
  for (const Registers& run : sums) {
    if (std::count(run.first, run.first + run.values.size(), kInFlight) != i64(run.values.size()))
      fault("missing wgmma wait: an accumulator was written while its product was in flight");
  }
  for (const Registers& run : inputs) {
    if (!std::equal(run.values.begin(), run.values.end(), run.first))
      fault("missing wgmma wait: an operand's registers were written while it was in flight");
  }
}

// Until the wait, the accumulator's values are kept in the queue, and its registers hold kInFlight.
// Only further products of the same shape may add to it meanwhile.
WgmmaRegisters WgmmaQueue::Lane::take_operands(i64 group) {
  if (operands.a) {
    require_fenced(operands.a, 4);
    inputs.push_back({const_cast<u32*>(operands.a), {operands.a, operands.a + 4}, group});
  }
  u32* const first = reinterpret_cast<u32*>(operands.sums);
  const size_t count = instruction.columns / 2;
  auto run = std::find_if(sums.begin(), sums.end(),
                          [&](const Registers& other) { return other.overlaps(first, count); });
  if (run == sums.end()) {
    require_fenced(first, count);
    run = sums.insert(run, {first, {first, first + count}});
    std::fill_n(first, count, kInFlight);
  } else if (run->first != first || run->values.size() != count) {
    fault("missing wgmma wait: products of different shapes share an accumulator");
  }
  run->group = group;
  return {reinterpret_cast<float*>(run->values.data()), operands.a};
}

void WgmmaQueue::Lane::deliver(i64 groups) {
  require_untouched();
  remove_finished(inputs, groups, [](const Registers&) {});
  remove_finished(sums, groups, [&](const Registers& run) {
    const auto names_it = [&](const Registers& other) { return other.first == run.first; };
    if (std::none_of(pinned.begin(), pinned.end(), names_it))
      fault("unpinned accumulator: a wgmma wait completes an accumulator that it does not name");
    std::copy(run.values.begin(), run.values.end(), run.first);
  });
  pinned.clear();
  fenced.clear();
}

}  // namespace jaxattn::emulator
