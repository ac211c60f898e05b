#include "runtime/exec/layout.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "base/narrow.h"
#include "cuda/kernels/lowering.h"
#include "plan/cost.h"
#include "runtime/exec/host_packets.h"
#include "transport/core/link.h"

namespace accl::runtime {
namespace {

using plan::kLargeSlots;
using transport::Arena;

static_assert(Arena::kPoolBytes == kLargeSlots * plan::kPoolSlotBytes);

// Small enough that a host's ranks pass it through their caches.
constexpr std::size_t kSegmentChunk = 64 * kKiB;
// The bytes that move in the fixed time of a slice: its stream operations, or its messages.
constexpr std::size_t kCopyEngineSliceCost = 256 * kKiB;
constexpr std::size_t kKernelSliceCost = 128 * kKiB;
// More would suit 100 Gbit/s. But on a slow wire, one direction's data could then get so far ahead
// that it held up the other's acknowledgements.
constexpr std::size_t kNetworkSliceCost = 32 * kKiB;
// Among many ranks a slice has many chunks, and each may be a message with a fixed cost of its own.
constexpr std::size_t kLeastBalancedChunk = 4 * kKiB;
// The longest message that needs no grant, which would wait behind the data going the other way.
constexpr std::size_t kPieceOfPair = transport::kMostNoteBytes;

bool crosses_hosts(const plan::Topology& topology) { return topology.host_count() > 1; }

// A pipeline of n slices wastes about one slice's time filling and draining, and pays a fixed cost
// for each. Their sum is least where the slice is the geometric mean of the message and the bytes
// that move in that fixed time.
std::size_t balanced_slices(const plan::Plan& plan, std::size_t block_bytes,
                            std::size_t bytes_per_fixed_cost) {
  const double in_slot = static_cast<double>(block_bytes) / plan.chunks * plan.cells;
  return static_cast<std::size_t>(
      std::max(1.0, std::round(std::sqrt(in_slot / static_cast<double>(bytes_per_fixed_cost)))));
}

// A kernel copies the shorter calls, and copy engines may copy the longer. A longer block never has
// fewer slices, so in an all_to_all a rank's longest gives it enough for all.
std::size_t device_slices(const plan::Plan& plan, std::size_t block_bytes) {
  return std::max(
      std::min<std::size_t>(balanced_slices(plan, block_bytes, kKernelSliceCost), kLargeSlots),
      balanced_slices(plan, block_bytes, kCopyEngineSliceCost));
}

std::size_t chunk_for(const Call& call, std::size_t slices) {
  if (call.uneven()) return Arena::kBytes;
  const std::size_t whole = divide_up(call.block_bytes, call.plan->chunks);
  return std::max({std::size_t{1}, std::min(whole, kLeastBalancedChunk), divide_up(whole, slices)});
}

// The ranks of an all_to_all know only their own pairs' sizes, so its cells are as large as can be.
// For copies to and from the GPU to overlap all the same, each pair cuts its block by itself.
bool cuts_by_pair(const Call& call, Staging staging) {
  return call.uneven() && staging == Staging::kDeviceRing && call.knobs.slice_bytes == 0;
}

std::size_t slices_of_pair(const plan::Plan& plan, std::size_t bytes, std::size_t cell_bytes) {
  return std::max({std::size_t{1},
                   std::min(device_slices(plan, bytes), divide_up(bytes, kPieceOfPair)),
                   divide_up(bytes, cell_bytes)});
}

std::uint32_t depth_for(const Call& call, Staging staging) {
  const bool on_segment = staging == Staging::kSegment;
  if (call.knobs.channels == 0) return on_segment ? ShmSegment::kSlots : kLargeSlots;
  return std::min(call.knobs.channels, on_segment ? ShmSegment::kSlots : kMostSlicesInFlight);
}

// Small slots pass from call to call with no handover, so they never move. A pinned slot never
// grows, because a kernel's slots mirror it.
std::uint32_t slots_for(const Call& call, Staging staging) {
  if (staging == Staging::kSegment) return ShmSegment::kSlots;
  return std::max(depth_for(call, staging), staging == Staging::kDeviceRing ? kLargeSlots : 1);
}

plan::SlotBudget budget_for(const plan::Topology& topology, const Call& call, Staging staging) {
  constexpr std::size_t kPage = 4 * kKiB;
  plan::SlotBudget budget{.depth = depth_for(call, staging)};
  if (staging == Staging::kSegment) {
    budget.slot_bytes = ShmSegment::kSlotBytes;
    budget.wanted_chunk_bytes = crosses_hosts(topology) ? ShmSegment::kSlotBytes : kSegmentChunk;
  } else {
    const bool pinned = staging == Staging::kDeviceRing;
    budget.slot_bytes = round_down(
        (pinned ? call.ring_bytes : Arena::kPoolBytes) / slots_for(call, staging), kPage);
    budget.wanted_chunk_bytes =
        chunk_for(call, pinned ? device_slices(*call.plan, call.block_bytes)
                               : balanced_slices(*call.plan, call.block_bytes, kNetworkSliceCost));
  }
  if (call.knobs.slice_bytes != 0) {
    budget.wanted_chunk_bytes = divide_up(call.knobs.slice_bytes, call.plan->chunks);
  }
  return budget;
}

}  // namespace

plan::Slicing slicing_of(const plan::Topology& topology, const Call& call, Staging staging) {
  plan::Slicing slicing =
      plan::cut(*call.plan, call.block_bytes, call.uneven(), budget_for(topology, call, staging));
  if (cuts_by_pair(call, staging)) {
    slicing.slices = slices_of_pair(*call.plan, call.block_bytes, slicing.chunk_bytes);
  } else if (staging == Staging::kDeviceRing && !call.uneven() && call.knobs == Knobs() &&
             slicing.slices > slicing.depth) {
    // The next call starts in the first slot, which is then free while several slices are still in
    // flight.
    const std::size_t slices = round_up(slicing.slices, slicing.depth / 2);
    slicing = plan::cut(*call.plan, call.block_bytes, false,
                        {slicing.slot_bytes, slicing.depth,
                         divide_up(call.block_bytes, slices * call.plan->chunks)});
  }
  return slicing;
}

Staging preferred_staging(const plan::Topology& topology, const Call& call) {
  if (call.memory() == MemoryType::kDevice) return Staging::kDeviceRing;
  return wants_pool(topology, call) ? Staging::kPool : Staging::kSegment;
}

bool wants_pool(const plan::Topology& topology, const Call& call) {
  if (call.memory() == MemoryType::kDevice || call.signature.rejected != 0) return false;
  const Knobs& knobs = call.knobs;
  if (!crosses_hosts(topology) && knobs.slice_bytes == 0 && knobs.channels == 0) return false;
  const auto in_slot = [&](std::size_t bytes) {
    return (call.uneven() ? bytes : std::min(bytes, call.block_bytes)) / call.plan->chunks *
           call.plan->cells;
  };
  if (in_slot(knobs.slice_bytes) > ShmSegment::kSlotBytes) return true;
  const bool fills_segment =
      call.uneven() || in_slot(call.block_bytes) > ShmSegment::kSlots * ShmSegment::kSlotBytes;
  return fills_segment && (crosses_hosts(topology) || knobs.channels > ShmSegment::kSlots);
}

Layout::Layout(const ShmSegment& segment, const Call& call, Staging staging,
               std::uint32_t first_slot)
    : segment_(segment),
      call_(call),
      staging_(staging),
      first_slot_(first_slot),
      slicing_(slicing_of(segment.members().topology(), call, staging)),
      slots_(slots_for(call, staging)),
      cuts_by_pair_(cuts_by_pair(call, staging)) {}

std::span<std::byte> Layout::block(const plan::Ref& ref) const {
  return (ref.space == plan::Space::kInput ? call_.input : call_.output)[ref.index];
}

plan::Slice Layout::range_in(const plan::Ref& ref, std::uint32_t slice) const {
  if (!cuts_by_pair_ || ref.space == plan::Space::kSlot) return slicing_.slice(slice);
  const std::size_t bytes = block(ref).size();
  const std::size_t slices = slices_of_pair(*call_.plan, bytes, slicing_.chunk_bytes);
  const std::size_t piece =
      std::min(round_up(divide_up(bytes, slices), kCacheBlock), slicing_.chunk_bytes);
  return {slice * piece, piece};
}

bool Layout::comes_in_packets(int peer) const {
  return call_.packets && peer != segment_.members().rank() &&
         call_.packets->carry(call_.output[peer].size());
}

std::byte* Layout::address(const plan::Ref& ref, std::uint32_t slice) const {
  // A block that comes in packets is unpacked into the cell that this rank's own block leaves free.
  if (ref.space == plan::Space::kSlot && comes_in_packets(ref.index)) {
    const int own = segment_.members().rank();
    return address({plan::Space::kSlot, own, own}, 0) + (ref.index * call_.packets->most_bytes());
  }
  const plan::Slice range = range_in(ref, slice);
  std::size_t within = ref.chunk * range.chunk_bytes;
  if (const plan::NarrowCells& narrow = call_.plan->narrow; narrow.hold(ref)) {
    within = (narrow.first * range.chunk_bytes) +
             ((ref.chunk - narrow.first) * narrow_bytes(narrow.compression, range.chunk_bytes));
  }
  if (ref.space != plan::Space::kSlot) return block(ref).data() + range.offset + within;
  const std::size_t offset = slot_offset(slice) + within;
  if (staging_ == Staging::kSegment) return segment_.small_slots(ref.index) + offset;
  return (staging_ == Staging::kPool ? segment_.arena(ref.index).pool()
                                     : segment_.device_ring(ref.index))
             .data() +
         offset;
}

std::size_t Layout::length(const plan::Extent& extent, std::uint32_t slice) const {
  if (extent.chunks == 0) return 0;
  return range_in(extent.first, slice)
      .length(extent, call_.uneven() ? block(extent.first).size() : call_.block_bytes);
}

std::span<std::byte> Layout::stored(const plan::Ref& ref, std::size_t bytes,
                                    std::uint32_t slice) const {
  if (const plan::NarrowCells& narrow = call_.plan->narrow; narrow.hold(ref)) {
    const std::size_t chunk = slicing_.slice(slice).chunk_bytes;
    bytes = (bytes / chunk * narrow_bytes(narrow.compression, chunk)) +
            narrow_bytes(narrow.compression, bytes % chunk);
  }
  return {address(ref, slice), bytes};
}

cuda::Addend Layout::addend() const {
  const std::vector<plan::Step>& steps = call_.plan->steps;
  if (steps.empty() || steps.back().engine != plan::Engine::kToDevice ||
      steps.back().action != plan::Action::kReduce) {
    return {};
  }
  const auto start_of = [&](const plan::Ref& ref) {
    return reinterpret_cast<std::uint64_t>(block(ref).data());
  };
  const Signature& signature = call_.signature;
  const cuda::Arithmetic arithmetic = cuda::arithmetic_of(signature.type, signature.op);
  const double divisor = signature.op == ReduceOp::kAverage
                             ? divisor_of(steps.back().division, segment_.members().size())
                             : 1;
  return {start_of(call_.plan->sources_of(steps.back()).back()) - start_of(steps.back().target),
          static_cast<std::uint32_t>(divisor), arithmetic.element, arithmetic.fold};
}

void Layout::list_copies(std::uint32_t slice, cuda::SliceCopies& copies) const {
  using Way = cuda::Copy::Way;
  std::optional<std::pair<Way, int>> last;  // The way and the slot of the copy before.
  for (const plan::Step& step : call_.plan->steps) {
    const bool goes_in = step.engine == plan::Engine::kToDevice;
    if (!goes_in && step.engine != plan::Engine::kFromDevice) continue;
    cuda::Copy copy{.way = Way::kToDevice, .bytes = length(step.extent, slice)};
    if (copy.bytes == 0) continue;
    copy.target = address(step.target, slice);
    const plan::Ref& source = call_.plan->sources_of(step).front();
    copy.source = address(source, slice);
    if (!goes_in)
      copy.way = step.target.space == plan::Space::kSlot ? Way::kToHost : Way::kOnDevice;
    if (copy.target == copy.source) continue;
    const std::pair ends(copy.way, (goes_in ? source : step.target).index);
    copy.shares_buffers = std::exchange(last, ends) == ends && copy.way != Way::kOnDevice &&
                          (goes_in ? call_.output : call_.input).listed().empty();
    (goes_in ? copies.in : copies.out).push_back(copy);
  }
}

}  // namespace accl::runtime
