#include "runtime/device/channel_set.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/numa.h"
#include "runtime/device/placement.h"

namespace accl::runtime {
namespace {

constexpr int kSpareMultiprocessors = 4;
// A plan copies each rank's block once each way at most, or else its few chunks.
constexpr std::size_t kLeastCopies = 64;

// Returns how many of this process's ranks use the GPU.
int count_rank(std::uint64_t gpu, int change) {
  static std::mutex mutex;
  static auto& ranks = *new std::map<std::uint64_t, int>;
  const std::scoped_lock lock(mutex);
  return ranks[gpu] += change;
}

bool is_unused(const std::shared_ptr<Channel>& channel) { return channel.use_count() == 1; }

}  // namespace

ChannelSet::~ChannelSet() {
  for (const std::uint64_t gpu : gpus_) count_rank(gpu, -1);
}

void ChannelSet::use_gpu(const ExecContext& context, const plan::Machine& machine, int device) {
  const cuda::GpuFacts& gpu = launcher->gpu();
  if (!gpus_.insert(gpu.id).second) return;
  count_rank(gpu.id, 1);
  if (gpus_.size() > 1) return;
  numa_node_ =
      place_near(gpu, machine, context.shm.arena(), context.network, context.status.engine());
  direct_ = set_up_gpu_direct(context, *launcher, device);
}

unsigned ChannelSet::multiprocessors() const {
  const cuda::GpuFacts& gpu = launcher->gpu();
  return std::max(
      1, (gpu.multiprocessors - kSpareMultiprocessors) / std::max(1, count_rank(gpu.id, 0)));
}

std::shared_ptr<Channel> ChannelSet::add_for_group(int ranks) {
  return of_groups_.emplace_back(
      std::make_shared<Channel>(*launcher, kLeastCopies + (std::size_t{2} * ranks)));
}

std::shared_ptr<Channel> ChannelSet::for_transfers(const ExecContext& context, int device,
                                                   std::optional<std::uint64_t> stream,
                                                   bool large) {
  const std::size_t bytes = ring_bytes(large);
  std::shared_ptr<Channel> chosen;
  for (const std::shared_ptr<Channel>& channel : of_transfers_) {
    if (channel->is_reserved || channel->ring().size() != bytes ||
        channel->last_stream.first != device)
      continue;
    if (channel->last_stream.second == stream) return channel;
    if (!chosen && channel->queue().empty()) chosen = channel;
  }
  if (!chosen) {
    chosen = std::make_shared<Channel>(*launcher, kLeastCopies);
    chosen->map_ring(create_shared_memory("accl-ring", bytes), bytes);
    if (numa_node_ >= 0) prefer_node(chosen->ring(), numa_node_);
    if (direct_) chosen->direct_ring = direct_->take(device, bytes);
    context.status.engine().run([&] { context.network.expose(chosen->ring(), true); });
    of_transfers_.push_back(chosen);
  }
  chosen->last_stream = {device, stream.value_or(0)};
  return chosen;
}

std::size_t ChannelSet::group_channels() const {
  return std::ranges::count_if(of_groups_,
                               [](const auto& one) { return one->has_calls && !is_unused(one); });
}

bool ChannelSet::has_only(const Channel& channel) const {
  return of_transfers_.empty() && std::ranges::all_of(of_groups_, [&](const auto& one) {
           return one.get() == &channel || is_unused(one);
         });
}

bool ChannelSet::is_early(const Channel& channel) const {
  return std::ranges::find(of_transfers_, &channel, &std::shared_ptr<Channel>::get) -
             of_transfers_.begin() <
         2;
}

void ChannelSet::free_unused(const ExecContext& context, std::size_t at_least) {
  const std::scoped_lock lock(mutex);
  if (std::cmp_less(std::ranges::count_if(of_groups_, is_unused), at_least) ||
      !DeviceQueue::is_process_idle()) {
    return;
  }
  Channels unused;
  context.status.engine().run([&] {
    const auto rest = std::ranges::stable_partition(of_groups_, std::not_fn(is_unused));
    for (std::shared_ptr<Channel>& channel : rest) {
      if (!channel->exposed.empty()) context.network.conceal(channel->exposed);
      unused.push_back(std::move(channel));
    }
    of_groups_.erase(rest.begin(), rest.end());
  });
}

void ChannelSet::add(const std::shared_ptr<Channel>& channel, std::uint32_t call, DeviceJob job) {
  channel->queue().add(call, std::move(job));
  if (std::ranges::find(active_, channel) == active_.end()) active_.push_back(channel);
  is_empty_ = false;
}

bool ChannelSet::advance() {
  if (active_.empty()) return false;
  bool moved = false;
  for (const auto& channel : active_) moved |= channel->queue().advance();
  if (std::erase_if(active_, [](const auto& channel) { return channel->queue().empty(); }) != 0) {
    is_empty_ = active_.empty();
  }
  return moved;
}

bool ChannelSet::awaits_ranks() const {
  return std::ranges::all_of(active_, [](const auto& one) { return one->queue().awaits_rank(); });
}

void ChannelSet::fail(const CallQueue& calls) {
  for (const auto& channel : active_) channel->queue().fail(calls);
}

bool ChannelSet::holds(const CallQueue& calls) const {
  return std::ranges::any_of(active_, [&](const auto& one) { return one->queue().holds(calls); });
}

bool ChannelSet::may_start(const CallQueue& calls) const {
  return std::ranges::any_of(active_,
                             [&](const auto& one) { return one->queue().may_start(calls); });
}

bool ChannelSet::is_unfinished(const CallQueue& calls) const {
  return std::ranges::any_of(active_,
                             [&](const auto& one) { return one->queue().is_unfinished(calls); });
}

void ChannelSet::for_each_queued(const CallQueue& calls, const CallQueue::Visitor& visit) const {
  for (const auto& channel : active_) channel->queue().for_each_queued(calls, visit);
}

}  // namespace accl::runtime
