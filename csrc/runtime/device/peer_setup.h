#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "cuda/staging/peer_memory.h"
#include "plan/machine.h"
#include "plan/topology.h"
#include "runtime/device/channel_set.h"

namespace accl::runtime {

// What one rank of a group can reach of its host's other GPUs. It never changes.
struct PeerAccess {
  int device = 0;
  cuda::PeerMemory* memory = nullptr;
  cuda::PeerLayout layout;
  // Each place's PeerMemory as this rank addresses it, or null if they are not linked.
  std::vector<std::shared_ptr<const std::uint64_t>> bases;
  cuda::PlanArguments arguments{};  // The part that is the same in every call.
  unsigned most_blocks = 1;
  bool is_on_pcie = false;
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

// A group's channel on one rank, and what the ranks have agreed about it.
struct GroupChannel {
  int device = kHostMemory;
  std::shared_ptr<Channel> channel;  // Null on a rank without a GPU.
  std::vector<RankGpu> gpus;
  // How many channels came before it, on the rank that has most. Later ones get less.
  int ordinal = 0;
  bool is_large = true;
  bool shares_gpu_with_process = false;
  bool has_threads_on_one_gpu = false;  // In this process.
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
// both ways.
PeerSetup set_up_peers(const ExecContext& context, ChannelSet& channels, const GroupChannel& group,
                       const Placement& placement, const AllGather& all_gather);

// With the launcher's device current.
RankGpu describe_gpu(const cuda::StreamLauncher& launcher, const Placement& placement, int rank);
// What joins that GPU to another, if peer access works.
plan::Wire wire_between(const cuda::StreamLauncher& launcher, const plan::Machine& machine,
                        const RankGpu& own, const RankGpu& other);

// What shows that the kernels of the rank at place `from` reach the memory of the one at `to`.
using Pattern = std::array<std::uint64_t, cuda::kProbeWords>;
Pattern probe_pattern(const Membership& members, int from, int to);

// The rank's GPU in an assumed machine, or -1.
int assumed_gpu_index(const Placement& placement, int rank);

// A collective. The group's topology with the links of an assumed machine, for host memory.
plan::Topology assume_links(const Membership& members, const Placement& placement,
                            const AllGather& all_gather);

}  // namespace accl::runtime
