#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/numbers.h"
#include "plan/plan.h"

namespace accl::plan {

// Where one slice lies in every block, and the size of its chunks and cells.
struct Slice {
  std::size_t offset = 0;
  std::size_t chunk_bytes = 0;

  // The bytes of `extent` that lie inside a block of `block_bytes`. Of several blocks, all but the
  // last take whole cells.
  std::size_t length(const Extent& extent, std::size_t block_bytes) const {
    const std::size_t begin = offset + (extent.first.chunk * chunk_bytes);
    if (begin >= block_bytes) return 0;
    const std::size_t whole = extent.chunks * chunk_bytes;
    return ((extent.blocks - 1) * whole) + std::min(whole, block_bytes - begin);
  }
};

// How a call is cut into slices, and how many are in flight. Slice i uses slot i modulo depth.
struct Slicing {
  std::size_t chunk_bytes = 0;
  std::size_t last_chunk_bytes = 0;  // The last slice spreads what is left over all its chunks.
  std::size_t slice_bytes = 0;
  std::size_t slot_bytes = 0;
  std::uint32_t slices = 0;  // At least one, so that an empty call still meets its peers.
  std::uint32_t depth = 0;

  Slice slice(std::uint32_t index) const {
    return {index * slice_bytes, index + 1 == slices ? last_chunk_bytes : chunk_bytes};
  }
};

struct SlotBudget {
  std::size_t slot_bytes = 0;
  std::uint32_t depth = 0;
  std::size_t wanted_chunk_bytes = 0;  // Less is used if the slot is too small for it.
};

// Cuts blocks of up to `block_bytes`. If they are `uneven`, that figure differs between ranks, and
// so decides nothing but the number of slices.
Slicing cut(const Plan& plan, std::size_t block_bytes, bool uneven, const SlotBudget& budget);

}  // namespace accl::plan
