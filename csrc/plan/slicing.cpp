#include "plan/slicing.h"

#include "base/error.h"
#include "base/narrow.h"

namespace accl::plan {

Slicing cut(const Plan& plan, std::size_t block_bytes, bool uneven, const SlotBudget& budget) {
  constexpr std::size_t kLine = 64;
  constexpr std::size_t kWidestElement = 16;
  const std::size_t room = budget.slot_bytes / plan.cells;
  std::size_t unit = room >= kLine ? kLine : kWidestElement;
  // So that which elements share a scale does not depend on the slicing.
  constexpr std::size_t kRunBytes = kNarrowRun * sizeof(float);
  if (plan.narrow.compression == Compression::kInt8 && room >= kRunBytes) unit = kRunBytes;
  require(room >= unit, "a cell holds an element");

  Slicing slicing;
  slicing.chunk_bytes = std::min(round_down(room, unit), round_up(budget.wanted_chunk_bytes, unit));
  slicing.slice_bytes = slicing.chunk_bytes * plan.chunks;
  slicing.slot_bytes = budget.slot_bytes;
  slicing.depth = budget.depth;
  slicing.slices = std::max<std::size_t>(1, divide_up(block_bytes, slicing.slice_bytes));
  const std::size_t left = block_bytes - ((slicing.slices - 1) * slicing.slice_bytes);
  slicing.last_chunk_bytes =
      uneven ? slicing.chunk_bytes : round_up(divide_up(left, plan.chunks), unit);
  return slicing;
}

}  // namespace accl::plan
