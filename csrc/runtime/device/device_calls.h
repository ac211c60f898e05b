#pragma once

#include <atomic>
#include <memory>

#include "collectives/selector.h"
#include "runtime/device/channel.h"
#include "runtime/device/kernel_calls.h"
#include "runtime/device/launch_barrier.h"

namespace accl::runtime {

// Puts one group's calls on CUDA streams, and hands their CPU side to the engine. It is for
// callers' threads.
class DeviceCalls {
 public:
  // For a group that has formed.
  DeviceCalls(ExecContext& context, Channel& channel, const Placement& placement);

  // Throws kUnsupported or kInvalidArgument unless calls can use this CUDA device.
  void check_device(int device);
  // Comes before any collective. `selector` is for the topology that set_up_peers() found.
  void attach(std::shared_ptr<collectives::Selector> selector,
              std::shared_ptr<const PeerAccess> access);
  // Calls `action` with that selector and the group's kernels, each of which may be null.
  template <typename Action>
  auto with_plans(const Action& action) {
    const std::scoped_lock lock(channel_.mutex);
    return action(selector_.get(), kernels_.get());
  }

  // Calls `on_rejected` before it throws for a call that has left no trace.
  Work run(Call call, const collectives::Demand& demand, void* stream,
           const std::function<void(const Error&)>& on_rejected);
  Work run(std::vector<Transfer> transfers, std::chrono::milliseconds timeout, void* stream);

  std::uint64_t register_buffer(const Buffer& buffer);
  // Returns whether it was registered.
  bool deregister_buffer(std::uint64_t id);

  // Tells the other ranks that `what` could not be done here.
  void fail_group(std::string_view what, const Error& error, bool spoils = false);

 private:
  struct DeviceCall;

  void prepare(DeviceCall& ready, Call& call, const collectives::Demand& demand,
               cuda::StreamLauncher& launcher);
  Work enqueue(cuda::StreamLauncher& launcher, void* stream, cuda::Program& program, DeviceJob job,
               bool paced);
  void pin_neighbours(cuda::StreamLauncher& launcher);
  bool shares_gpu_with_process(std::uint64_t gpu) const;
  bool shares_gpu_with_thread(std::uint64_t gpu) const;

  ExecContext& context_;
  const Membership& members_;
  Channel& channel_;
  const Placement& placement_;
  // Whether another process on this machine counts as a different host.
  bool has_hidden_neighbour_ = false;
  std::atomic<int> checked_device_{kHostMemory};

  // Under the channel's mutex.
  std::unique_ptr<LaunchBarrier> launch_barrier_;
  std::shared_ptr<collectives::Selector> selector_;
  std::shared_ptr<Registry> registry_;
  std::shared_ptr<KernelCalls> kernels_;  // Null without peer access.
  bool pinned_ = false;
};

}  // namespace accl::runtime
