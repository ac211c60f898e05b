#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "accl/call_site.h"
#include "accl/tuning.h"
#include "accl/types.h"
#include "plan/cost.h"
#include "plan/plan.h"

namespace accl::runtime {

class CountedBlocks;
class HostPackets;

// Host calls and CUDA calls are numbered apart, because a CUDA call gets its number only when its
// stream reaches it.
enum class MemoryType : std::uint8_t { kHost, kDevice };
inline constexpr std::size_t kMemoryTypes = 2;

// What all ranks must agree on for a collective.
struct Signature {
  // Elements in a block. Zero for all_to_all, which has a balance. With `Call::counted`, in a row.
  std::uint64_t count = 0;
  std::int16_t root = 0;
  Collective collective = Collective::kBarrier;
  DataType type = DataType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  std::uint8_t rejected = 0;
  Compression compression = Compression::kNone;
  // An uneven all_gather, gather or scatter, whose blocks and plan are those of an all_to_all. It
  // leaves no padding, since signatures travel as bytes.
  std::uint8_t as_all_to_all = 0;

  // The root of the allgathers in which ranks set up for CUDA calls.
  static constexpr std::int16_t kSetUp = -1;
  // And of the one in which they compare their rules.
  static constexpr std::int16_t kSetRules = -2;
  // And of Communicator::agree's barrier, whose count is a hash of its text.
  static constexpr std::int16_t kAgree = -3;
  // And of the allgathers of grow and count_newcomers.
  static constexpr std::int16_t kGrow = -4;

  bool operator==(const Signature&) const = default;
  std::uint64_t hash() const;
};

// A call's blocks, without an allocation for the usual single buffer.
class BlockList {
 public:
  BlockList() = default;
  BlockList(void* first, std::size_t block_bytes)
      : first_(static_cast<std::byte*>(first), block_bytes) {}
  explicit BlockList(std::span<const Buffer> buffers);

  std::span<std::byte> operator[](std::size_t block) const {
    if (!listed_.empty()) return listed_[block];
    return {first_.data() + (block * first_.size()), first_.size()};
  }

  // Empty if the blocks are equal, and follow each other.
  std::span<const std::span<std::byte>> listed() const { return listed_; }

 private:
  std::span<std::byte> first_;
  std::vector<std::span<std::byte>> listed_;
};

// A checked collective call.
struct Call {
  Signature signature;
  BlockList input;
  BlockList output;
  std::size_t block_bytes = 0;                 // The longest block, for all_to_all.
  std::shared_ptr<CountedBlocks> counted;      // Set if only the GPU knows the blocks.
  std::shared_ptr<const HostPackets> packets;  // Set if the CPU moves its short blocks in those.
  Factor factor = 1;
  bool wraps = false;
  std::shared_ptr<ErrorFeedback> feedback;  // With a value for each element of the input.
  // For all_to_all: hashes of what this rank sends, less those of what it expects. The sum over all
  // ranks is zero if every pair agrees.
  std::uint64_t balance = 0;
  std::string rejection;  // Or the text to agree on.
  int device = kHostMemory;
  bool in_place = false;
  const plan::Plan* plan = nullptr;
  Knobs knobs;
  std::size_t ring_bytes =
      plan::kLargeSlots * plan::kPinnedSlotBytes;  // Of its channel, for each rank.
  std::chrono::milliseconds timeout{};
  bool waits_for_late_ranks = false;  // The timeout is then only for silent ones.
  CallOrigin origin;

  bool uneven() const {
    return signature.as_all_to_all != 0 || signature.collective == Collective::kAllToAll;
  }
  MemoryType memory() const {
    return device == kHostMemory ? MemoryType::kHost : MemoryType::kDevice;
  }
};

// As "all_reduce #412", or "CUDA all_reduce #7".
std::string describe_call(const Signature& signature, MemoryType memory, std::uint64_t number);

}  // namespace accl::runtime
