#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "collectives/selector.h"
#include "runtime/device/device_batch.h"
#include "runtime/device/kernel_calls.h"
#include "runtime/device/launch_barrier.h"
#include "runtime/device/packet_calls.h"

namespace accl::runtime {

// Puts one group's calls on CUDA streams, and hands their CPU side to the engine. It is for
// callers' threads.
class DeviceCalls {
 public:
  // For a group that has formed.
  DeviceCalls(ExecContext& context, ChannelSet& channels, const Placement& placement);
  DeviceCalls(const DeviceCalls&) = delete;
  DeviceCalls& operator=(const DeviceCalls&) = delete;
  ~DeviceCalls();

  // Throws kUnsupported or kInvalidArgument unless calls can use this CUDA device.
  void check_device(int device);
  // A collective, which comes before any other. It gives the group its channel, and finds out which
  // GPUs can reach each other. Returns the topology with those links.
  plan::Topology attach(int device, const AllGather& all_gather);
  // For that topology. Where it leaves open which way is quickest, this is a collective that times
  // them, if `may_time`.
  void use(std::shared_ptr<collectives::Selector> selector, bool may_time,
           const AllGather& all_gather);
  // Whether a large collective may begin before the end of the one before it, on another stream.
  bool overlaps_calls() const { return overlaps_calls_; }
  std::size_t gpu_memory_bytes() const;
  // Once attached, each rank's.
  std::vector<cuda::GpuFacts> gpus() const;
  std::size_t ring_bytes() const { return ChannelSet::ring_bytes(group_.is_large); }
  // Calls `action` with that selector and the group's kernels, each of which may be null.
  template <typename Action>
  auto with_plans(const Action& action) {
    const std::scoped_lock lock(channels_.mutex);
    return action(selector_.get(), kernels_.get());
  }

  // Calls `on_rejected` before it throws for a call that has left no trace.
  Work run(Call call, const collectives::Demand& demand, const CallOptions& options,
           const std::function<void(const Error&)>& on_rejected);
  // While `calls` runs, this thread's small collectives wait to be launched together.
  void fuse(const std::function<void()>& calls);
  // Launches those that wait.
  void flush();
  Work run(std::vector<Transfer> transfers, std::chrono::milliseconds timeout, void* stream);

  std::uint64_t register_buffer(const Buffer& buffer);
  // Returns whether it was registered.
  bool deregister_buffer(std::uint64_t id);

  // Tells the other ranks that `what` could not be done here.
  void fail_group(std::string_view what, const Error& error);

 private:
  struct DeviceCall;

  void prepare(DeviceCall& ready, Call& call, const collectives::Demand& demand,
               cuda::StreamLauncher& launcher, const CallOptions& options);
  Work run_in_packets(Call&& call, cuda::StreamLauncher& launcher, void* stream, bool captured);
  void count_call();
  void flush(cuda::StreamLauncher& launcher, int current_device);
  Work launch(void* stream, cuda::Program& program, DeviceJob job);
  void time_ways(const AllGather& all_gather);
  unsigned stage_blocks_for(std::size_t bytes, unsigned wanted) const;
  bool is_only_channel() const;
  // Whether the call's short blocks go in packets, which the caller's thread must pick out. A rule
  // could make the slots too small for the CPU's end.
  bool has_packet_pairs(const Call& call) const {
    return call.uneven() && !call.counted && packets_ &&
           (call.plan->in_kernel || (packets_->cpu_end() && call.knobs == Knobs()));
  }
  bool have_all_made_call(std::size_t bytes, std::uint32_t slices) const;
  std::shared_ptr<Channel> channel_for(const DeviceTransfers& batch, int device,
                                       cuda::StreamLauncher& launcher, void* stream);
  Work enqueue(const std::shared_ptr<Channel>& channel, void* stream, cuda::Program& program,
               DeviceJob job);

  ExecContext& context_;
  const Membership& members_;
  ChannelSet& channels_;
  const Placement& placement_;
  std::atomic<int> checked_device_{kHostMemory};
  std::atomic<bool> overlaps_calls_{false};

  // Under the channels' mutex.
  GroupChannel group_;
  std::unique_ptr<LaunchBarrier> launch_barrier_;
  std::shared_ptr<collectives::Selector> selector_;
  std::shared_ptr<Registry> registry_;
  std::shared_ptr<KernelCalls> kernels_;  // Null without peer access.
  std::unique_ptr<PacketCalls> packets_;  // Null where calls cannot go in packets.
  // The calls in its launch so far.
  struct {
    std::vector<Call> calls;
    void* stream = nullptr;
    bool captured = false;
    std::shared_ptr<Completion> completion;
  } fused_;
  std::atomic<std::thread::id> fusing_;
  std::shared_ptr<TransferState> transfers_;
  std::uint64_t made_ = 0;                  // Uncaptured collectives.
  std::shared_ptr<Channel> graph_channel_;  // For transfers, while graphs hold some.
};

}  // namespace accl::runtime
