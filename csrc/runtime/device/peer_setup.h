#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "cuda/staging/peer_memory.h"
#include "plan/machine.h"
#include "plan/topology.h"
#include "runtime/device/channel.h"

namespace accl::runtime {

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

// A blocking allgather on host memory, for set-up.
class AllGather {
 public:
  using Bytes = std::function<void(std::span<const std::byte> own, std::span<std::byte> all)>;

  AllGather(int ranks, Bytes bytes) : ranks_(ranks), bytes_(std::move(bytes)) {}

  template <typename Value>
  std::vector<Value> operator()(const Value& own) const {
    std::vector<Value> all(ranks_);
    bytes_(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }

 private:
  int ranks_;
  Bytes bytes_;
};

// Where a rank runs.
struct Placement {
  plan::Machine machine;
  int gpu_index = 0;  // Its GPU, if the machine is an assumed one.
};

struct PeerSetup {
  plan::Topology topology;                   // The group's, with the links that work.
  std::shared_ptr<const PeerAccess> access;  // Null if this rank has none.
};

// Returns whether `is_idle` came true within `limit`. It polls, since the GPU's work may be queued
// behind a stream that waits for this very rank. With a `status`, it heeds Config::interrupt.
bool await_idle(const std::function<bool()>& is_idle, std::chrono::milliseconds limit,
                GroupStatus* status = nullptr);

// A collective. Maps each neighbour's GPU memory, and trusts it only after data has made the trip
// both ways. A rank without a GPU passes kHostMemory. `ranks_in_process` counts the threads that
// may have kernels on a GPU at the same time.
PeerSetup set_up_peers(const ExecContext& context, Channel& channel, const Placement& placement,
                       int device, int ranks_in_process, const AllGather& all_gather);

// A collective. The group's topology with the links of an assumed machine, for host memory.
plan::Topology assume_links(const Membership& members, const Placement& placement,
                            const AllGather& all_gather);

}  // namespace accl::runtime
