#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "plan/cost.h"
#include "plan/machine.h"
#include "runtime/device/channel.h"
#include "runtime/device/gpu_direct.h"

namespace accl::runtime {

// A rank's channels, and its way to its GPUs.
class ChannelSet final : public CallQueue::Enqueued {
 public:
  // A rank's pinned ring. Large ones are for its first groups, and for batches of many peers.
  static constexpr std::size_t ring_bytes(bool large) {
    return large ? plan::kLargeSlots * plan::kPinnedSlotBytes : 4 * kMiB;
  }

  ChannelSet() = default;
  ChannelSet(const ChannelSet&) = delete;
  ChannelSet& operator=(const ChannelSet&) = delete;
  ~ChannelSet() override;

  // Calls `action` with the launcher, under the mutex, and with the device current.
  template <typename Action>
  auto with_gpu(int device, const Action& action) {
    const std::scoped_lock lock(mutex);
    if (!launcher) launcher = cuda::StreamLauncher::open();
    const auto scope = launcher->enter(device);
    return action(*launcher);
  }

  // Frees the channels of groups that have closed, if there are at least so many. That may wait for
  // running kernels, and so is put off while any call of this process is pending.
  void free_unused(const ExecContext& context, std::size_t at_least);

  // The rest, down to the engine's, is for callers' threads, under the mutex. These four need
  // with_gpu().

  // Before each device's first call.
  void use_gpu(const ExecContext& context, const plan::Machine& machine, int device);
  // The multiprocessors that this rank's kernels may fill: its part of the GPU, less a few.
  unsigned multiprocessors() const;
  std::shared_ptr<Channel> add_for_group(int ranks);
  // The channel that the stream's pending transfers have, or else an idle one.
  std::shared_ptr<Channel> for_transfers(const ExecContext& context, int device,
                                         std::optional<std::uint64_t> stream, bool large);

  // Those that groups still hold.
  std::size_t group_channels() const;
  // Whether no other channel could have a call behind a wait of this one's.
  bool has_only(const Channel& channel) const;
  // Whether it is one of the first two for transfers, which may take more of the GPU.
  bool is_early(const Channel& channel) const;
  int numa_node() const { return numa_node_; }

  std::mutex mutex;
  std::unique_ptr<cuda::StreamLauncher> launcher;
  // Ranks that are threads on one GPU run all their collectives in one order. This made the last.
  std::weak_ptr<Channel> last_paced;

  // For the engine, but empty() is for any thread.
  void add(const std::shared_ptr<Channel>& channel, std::uint32_t call, DeviceJob job);
  bool advance();
  bool empty() const { return is_empty_; }
  // Whether every running call has long waited for another rank, which will wake this one.
  bool awaits_ranks() const;
  // As DeviceQueue's methods, for all channels.
  void fail(const CallQueue& calls);
  bool holds(const CallQueue& calls) const;
  bool may_start(const CallQueue& calls) const override;
  bool is_unfinished(const CallQueue& calls) const override;
  void for_each_queued(const CallQueue& calls, const CallQueue::Visitor& visit) const override;

 private:
  using Channels = std::vector<std::shared_ptr<Channel>>;

  std::set<std::uint64_t> gpus_;
  int numa_node_ = -1;
  std::optional<GpuDirect> direct_;
  Channels of_groups_;
  Channels of_transfers_;

  Channels active_;  // Those that have jobs.
  std::atomic<bool> is_empty_{true};
};

}  // namespace accl::runtime
