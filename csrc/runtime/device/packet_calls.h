#pragma once

#include <map>
#include <memory>
#include <vector>

#include "runtime/device/peer_setup.h"
#include "runtime/exec/host_packets.h"

namespace accl::runtime {

// Gathers a group's small calls into one launch of the packet kernel. For callers' threads, under
// the channels' mutex.
class PacketCalls {
 public:
  // `access` is null on a rank without peer access.
  PacketCalls(const Membership& members, const plan::Topology& topology, const GroupChannel& group,
              const PeerAccess* access);

  // The longest block of an all_to_all that goes in packets.
  std::size_t most_pair_bytes() const { return most_pair_bytes_; }
  // Null if any rank has peer access, and so keeps its place in the rings on its GPU.
  const std::shared_ptr<const HostPackets>& cpu_end() const { return cpu_end_; }

  // Whether the call fits the launch so far, and needs nothing that it writes. `plan` is the call's
  // in packets.
  bool has_room_for(const Call& call, const plan::Plan& plan);
  void add(const Call& call, const plan::Plan& plan);
  // Gives the launch to the program, and starts another. It is good until the next add().
  void finish(cuda::StreamLauncher& launcher, cuda::Program& program);

 private:
  using Range = std::pair<std::uint64_t, std::uint64_t>;
  struct Footprint {
    Range read;
    Range written;
  };

  const cuda::Hop& hop_of(const plan::Plan& plan);
  Footprint footprint_of(const Call& call, const cuda::Hop& hop) const;
  std::size_t lines_of(const Call& call) const;
  void place_rings(cuda::PacketLaunch& launch,
                   const std::function<std::uint64_t(int place)>& inboxes_of) const;
  void place_host_rings(cuda::PacketLaunch& launch, std::uint64_t start) const;

  const Membership& members_;
  Channel& channel_;
  std::size_t ring_bytes_;
  std::size_t room_;
  std::size_t most_pair_bytes_;
  std::shared_ptr<const HostPackets> cpu_end_;
  unsigned most_blocks_ = 1;
  std::map<const plan::Plan*, cuda::Hop> hops_;
  cuda::PacketArguments arguments_{};
  std::vector<Footprint> footprints_;  // Of the launch's calls.
};

}  // namespace accl::runtime
