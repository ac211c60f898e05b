#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/core/shm_segment.h"
#include "runtime/device/peer_setup.h"

namespace accl::runtime {

// The buffers that a rank has registered with a group, and its mappings of its neighbours'.
//
// Registering is local. The rank posts the buffer in the segment; each neighbour maps it during a
// later call of its own, and answers with the address that it got. Once all have, the rank's
// kernels offer the buffer to theirs. For callers' threads, under the channels' mutex.
class Registry {
 public:
  explicit Registry(const ShmSegment& segment) : members_(segment.members()), segment_(segment) {}

  std::uint64_t add(const Buffer& buffer);
  // Returns whether it was there.
  bool remove(std::uint64_t id);

  // Posts what is new here, and maps what is new next door.
  void refresh(const PeerAccess& access);
  // Where each neighbour finds `memory`, by place. Nothing unless all of them can.
  std::optional<std::array<std::uint64_t, cuda::kMostPeers>> find(
      std::span<const std::byte> memory) const;

 private:
  struct Registration {
    Buffer buffer;
    Posting* posting = nullptr;
  };
  struct Neighbour {
    std::uint64_t version = 0;
    std::map<std::uint64_t, std::shared_ptr<const std::uint64_t>> imports;
  };

  void post(const PeerAccess& access);
  void read(int place, const PeerAccess& access);

  const Membership& members_;
  const ShmSegment& segment_;
  std::map<std::uint64_t, Registration> registrations_;
  std::uint64_t last_id_ = 0;
  bool has_unposted_ = false;
  std::array<Neighbour, cuda::kMostPeers> neighbours_;
};

}  // namespace accl::runtime
