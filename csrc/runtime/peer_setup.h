#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "cuda/peer_memory.h"
#include "plan/topology.h"

namespace accl::runtime {

class Group;
class Member;

// What one rank of a group can reach of its host's other GPUs. It never changes.
struct PeerAccess {
  int device = 0;
  cuda::PeerMemory* memory = nullptr;
  std::shared_ptr<const int> page;
  // Each place's PeerMemory as this rank addresses it, or null if they are not linked.
  std::vector<std::shared_ptr<const std::uint64_t>> bases;
  cuda::PlanArguments arguments{};  // The part that is the same in every call.
  unsigned most_blocks = 1;
  // Ranks are processes that take turns on a GPU, so their kernels must not wait for each other.
  bool time_sliced = false;
};

struct PeerSetup {
  plan::Topology topology;                   // The group's, with the links that work.
  std::shared_ptr<const PeerAccess> access;  // Null if this rank has none.
};

// Returns whether `is_idle` came true within `limit`. It polls, since the GPU's work may be queued
// behind a stream that waits for this very rank. With a `group`, it heeds Config::interrupt.
bool await_idle(const std::function<bool()>& is_idle, std::chrono::milliseconds limit,
                Group* group = nullptr);

// A collective. Maps each neighbour's GPU memory, and trusts it only after data has made the trip
// both ways. A rank without a GPU passes kHostMemory.
PeerSetup set_up_peers(Member& member, int device);

// A collective. The group's topology with the links of an assumed machine, for host memory.
plan::Topology assume_links(Member& member);

}  // namespace accl::runtime
