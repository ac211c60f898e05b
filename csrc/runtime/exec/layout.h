#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/staging/stream_launcher.h"
#include "plan/slicing.h"
#include "plan/topology.h"
#include "runtime/core/call.h"
#include "runtime/core/shm_segment.h"

namespace accl::runtime {

enum class Staging : std::uint8_t {
  kSegment,     // The group's own small slots.
  kPool,        // Large slots that every rank has borrowed for this call.
  kDeviceRing,  // The pinned slots of the group's channel.
};

inline constexpr std::uint32_t kMostSlicesInFlight = 16;

// Whether a host call gains from large slots. It is the same on all ranks.
bool wants_pool(const plan::Topology& topology, const Call& call);
// What the call gets unless the pool is lent.
Staging preferred_staging(const plan::Topology& topology, const Call& call);
plan::Slicing slicing_of(const plan::Topology& topology, const Call& call, Staging staging);

// Turns a plan's references into addresses and lengths, for one call.
class Layout {
 public:
  // The slot of slice 0 is `first_slot`.
  Layout(const ShmSegment& segment, const Call& call, Staging staging,
         std::uint32_t first_slot = 0);

  Staging staging() const { return staging_; }
  const plan::Slicing& slicing() const { return slicing_; }

  std::size_t slot_offset(std::uint32_t slice) const {
    return (first_slot_ + slice) % slots_ * slicing_.slot_bytes;
  }
  bool comes_in_packets(int peer) const;
  std::byte* address(const plan::Ref& ref, std::uint32_t slice) const;
  std::size_t length(const plan::Extent& extent, std::uint32_t slice) const;

  // The memory that holds a step's `bytes` from `ref` on, which is shorter in narrow cells.
  std::span<std::byte> stored(const plan::Ref& ref, std::size_t bytes, std::uint32_t slice) const;

  // The plan's device steps for one slice.
  void list_copies(std::uint32_t slice, cuda::SliceCopies& copies) const;
  // What those that come in must add.
  cuda::Addend addend() const;

 private:
  std::span<std::byte> block(const plan::Ref& ref) const;
  plan::Slice range_in(const plan::Ref& ref, std::uint32_t slice) const;

  const ShmSegment& segment_;
  const Call& call_;
  Staging staging_;
  std::uint32_t first_slot_;
  plan::Slicing slicing_;
  std::uint32_t slots_;  // At least as many as slices are in flight.
  bool cuts_by_pair_;
};

}  // namespace accl::runtime
