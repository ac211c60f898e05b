#include "runtime/device/channel_setup.h"

#include <algorithm>
#include <cerrno>
#include <set>

#include "base/numa.h"
#include "plan/packets.h"

namespace accl::runtime {
namespace {

// A rank's first few channels are large, and the rest small, so that hundreds of groups fit.
constexpr int kLargeChannels = 4;
// A small channel's slots have no room for the cells of a larger group's plans.
constexpr int kMostRanksOfSmall = 64;
// Threads cannot free memory while their siblings may be in calls, as they may be at a close.
constexpr std::size_t kMostUnusedChannels = 4;

RankGpu describe_own(const Membership& members, ChannelSet& channels, const Placement& placement,
                     int device) {
  if (device == kHostMemory) return {.peer_level = static_cast<int>(plan::allowed_peer_level())};
  return channels.with_gpu(device, [&](const cuda::StreamLauncher& launcher) {
    RankGpu own = describe_gpu(launcher, placement, members.rank());
    own.channels = static_cast<int>(channels.group_channels());
    return own;
  });
}

void find_sharing(const Membership& members, GroupChannel& group) {
  std::set<std::uint64_t> in_process;
  for (int rank = 0; rank < members.size(); ++rank) {
    const std::uint64_t gpu = group.gpus[rank].gpu.id;
    if (gpu == 0) continue;
    if (members.is_in_process(rank)) {
      group.has_threads_on_one_gpu |= !in_process.insert(gpu).second;
    } else {
      group.shares_gpu_with_process |= gpu == group.gpus[members.rank()].gpu.id;
    }
  }
}

// The host's first rank makes it, and passes it to the rest.
Fd share_rings(const ExecContext& context, std::size_t bytes) {
  const Membership& members = context.members;
  const std::span<const int> local = members.local_ranks();
  const bool makes = members.local_index() == 0;
  std::optional<Fd> memory;
  if (makes) memory = create_shared_memory("accl-ring", bytes);
  std::size_t given = 1;
  const auto try_once = [&] {
    if (!makes) memory = context.shm.take(members.id());
    while (makes && given < local.size() &&
           transport::ShmTransport::give(*context.segment.neighbour(local[given]), members.id(),
                                         *memory))
      ++given;
  };
  const auto is_shared = [&] {
    context.status.engine().run(try_once);
    if (makes ? given == local.size() : memory.has_value()) return true;
    if (context.status.failed()) std::rethrow_exception(context.status.show_error());
    return false;
  };
  if (!await_idle(is_shared, members.config().timeout, &context.status)) {
    fail(ErrorCode::kTimeout, "the ranks of its host did not share their staging memory in time");
  }
  if (!*memory) fail_errno("receive the group's staging memory", EMFILE);
  return std::move(*memory);
}

}  // namespace

GroupChannel set_up_channel(const ExecContext& context, ChannelSet& channels,
                            const Placement& placement, int device, const AllGather& all_gather) {
  const Membership& members = context.members;
  channels.free_unused(context, kMostUnusedChannels);
  GroupChannel group{.device = device,
                     .gpus = all_gather(describe_own(members, channels, placement, device))};
  group.ordinal = std::ranges::max(group.gpus, {}, &RankGpu::channels).channels;
  group.is_large = group.ordinal < kLargeChannels || members.size() > kMostRanksOfSmall;
  find_sharing(members, group);

  const std::size_t bytes = members.local_ranks().size() * ChannelSet::ring_bytes(group.is_large);
  const std::size_t packet_bytes = plan::packet_area_bytes(false, group.is_large);
  // After the exchange, a first rank that dies or freezes is named, as in any call.
  Fd memory = members.local_index() == 0 ? share_rings(context, bytes + packet_bytes) : Fd();
  if (members.topology().most_per_host() > 1) all_gather(0);
  if (!memory) memory = share_rings(context, bytes + packet_bytes);

  if (device != kHostMemory) {
    channels.with_gpu(device, [&](const cuda::StreamLauncher& /*launcher*/) {
      group.channel = channels.add_for_group(members.size());
      group.channel->map_ring(memory, bytes, packet_bytes);
      context.segment.set_device_rings(group.channel->ring());
      const std::span<std::byte> own = context.segment.device_ring(members.rank());
      if (channels.numa_node() >= 0) prefer_node(own, channels.numa_node());
      if (members.topology().host_count() == 1) return;
      group.channel->exposed = own;
      context.status.engine().run([&] { context.network.expose(own, true); });
    });
  }
  // Whoever pins a ring places its pages, so each rank must have said where its own belong.
  if (members.topology().most_per_host() > 1) all_gather(0);
  return group;
}

}  // namespace accl::runtime
