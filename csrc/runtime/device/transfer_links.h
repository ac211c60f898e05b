#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <span>

#include "runtime/device/peer_setup.h"

namespace accl::runtime {

// Peer access for the transfers of a group that has made no CUDA collective, and so has had no
// moment at which all its ranks could set it up.
//
// Each rank posts some GPU memory in the segment. A sender maps its receiver's when it next
// enqueues a send, and reads and writes a pattern there, which the receiver then looks for. Nobody
// waits for any of that: until both have found what they should, transfers go through host memory.
class TransferLinks {
 public:
  static constexpr cuda::PeerLayout kLayout{.transfer_bytes = 8 * kMiB};

  explicit TransferLinks(const ShmSegment& segment)
      : members_(segment.members()), segment_(segment) {}

  // For callers' threads, in ChannelSet::with_gpu. `peer` is a neighbour, in a large transfer.
  void prepare(ChannelSet& channels, const Placement& placement, int device, int peer, bool sends);
  bool has_nvlink() const { return has_nvlink_; }
  // Under the channels' mutex.
  std::size_t gpu_memory_bytes() const { return channel_ ? channel_->gpu_memory_bytes() : 0; }

  // The rest is for the engine.

  // Before a send from that device is offered. Tells the receiver whether it can be written there.
  void offer(int device, int peer) const;
  // After the offer has arrived.
  bool accepts(int device, int peer);
  // The landing of this rank or of a receiver, as this rank addresses it.
  std::uint64_t address(int rank) const { return *bases_[place_of(rank)]; }
  Channel& channel() const { return *channel_; }

 private:
  int place_of(int rank) const { return members_.topology().local_index(rank); }
  void post(ChannelSet& channels, const Placement& placement, int device);
  plan::Wire wire_to(const cuda::StreamLauncher& launcher, const Placement& placement,
                     int peer) const;
  void probe(int peer);
  void fetch(std::uint64_t source, int place, int word) const;
  bool has_fetched(int place, int word, int from, int to) const;

  const Membership& members_;
  const ShmSegment& segment_;
  // The engine reads these three only once the landing is posted, or a probe is out.
  int device_ = kHostMemory;
  std::shared_ptr<Channel> channel_;
  std::array<std::shared_ptr<const std::uint64_t>, cuda::kMostPeers> bases_;
  std::array<bool, cuda::kMostPeers> has_tried_{};
  std::array<bool, cuda::kMostPeers> has_looked_{};
  bool has_nvlink_ = false;
  std::array<std::atomic<bool>, cuda::kMostPeers> has_probed_{};
  std::array<bool, cuda::kMostPeers> has_accepted_{};  // The engine's.
};

}  // namespace accl::runtime
