#include "plan/cost.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace accl::plan {

namespace {

// For each byte of a block. A rank's copies, conversions and sockets take turns on its CPU.
double cpu_seconds(const Load& load, double block_bytes, const Rates& rates) {
  const double buffer_bytes = 2 * load.buffer_volume * block_bytes;
  const double missed = 1 - (rates.cache_bytes / std::max(buffer_bytes, rates.cache_bytes));
  const double from_memory = std::min(missed * load.buffer_volume, load.memory_volume);
  const double per_miss = (1 / rates.memory_bytes_per_second) - (1 / rates.cache_bytes_per_second);
  // A CUDA call's copies pass between devices, so no cache holds them.
  const double copies =
      load.buffer_volume == 0
          ? load.memory_volume / rates.memory_bytes_per_second
          : (load.memory_volume / rates.cache_bytes_per_second) + (from_memory * per_miss);
  return copies + (load.converted_volume / rates.conversion_bytes_per_second) +
         (load.socket_volume / rates.socket_bytes_per_second);
}

}  // namespace

double predict_seconds(const Load& load, std::size_t block_bytes, const Rates& rates) {
  const auto bytes = static_cast<double>(block_bytes);
  const double latency = rates.call_seconds + (load.signals * rates.signal_seconds) +
                         (load.hops * rates.hop_seconds) + (load.messages * rates.message_seconds) +
                         (load.kernel_rounds * rates.kernel_round_seconds) +
                         (load.staged ? rates.staging_seconds : 0);
  const std::array stages{
      std::max(cpu_seconds(load, bytes, rates), load.pcie_volume / rates.pcie_bytes_per_second),
      load.network_volume / rates.network_bytes_per_second,
      load.lane_volume / rates.lane_bytes_per_second, load.gpu_volume / rates.gpu_bytes_per_second};
  const double longest_slice =
      static_cast<double>(load.staged ? kPinnedSlotBytes : kPoolSlotBytes) /
      std::max(load.slot_volume, 1.0);
  // Every slice pays for its messages and hops again. Slots do not grow with the ranks, so among
  // many hosts a ring's messages are short, and this is what sets its pace.
  const double later_slices =
      std::max(0.0, std::ceil(bytes / longest_slice) - 1) *
      std::max(load.messages * rates.message_seconds, load.hops * rates.hop_seconds / kLargeSlots);
  // Slices overlap the stages, so the slowest sets the pace. The others show while the pipeline
  // fills and drains, which is about one slice's time.
  constexpr double kSliceBytes = 1 << 20;
  const double slowest = std::ranges::max(stages);
  const double others = std::accumulate(stages.begin(), stages.end(), -slowest);
  return latency + std::max(bytes * slowest, later_slices) +
         (std::min({bytes, kSliceBytes, longest_slice}) * others);
}

double least_network_volume(Collective collective, const Topology& topology) {
  const double hosts = topology.host_count();
  const int ranks = topology.size();
  if (topology.host_count() == 1) return 0;
  switch (collective) {
    case Collective::kAllReduce:
      return 2 * (hosts - 1) / hosts;
    case Collective::kAllGather:
    case Collective::kReduceScatter:
      return ranks - topology.fewest_per_host();
    case Collective::kGather:
    case Collective::kScatter:
      return ranks - topology.most_per_host();
    case Collective::kBroadcast:
    case Collective::kReduce:
      return 1;
    case Collective::kAllToAll: {
      double most = 0;
      for (int host = 0; host < topology.host_count(); ++host) {
        const auto local = static_cast<double>(topology.ranks_on(host).size());
        most = std::max(most, local * (ranks - local));
      }
      return most;
    }
    case Collective::kBarrier:
      break;
  }
  return 0;
}

double lower_bound_seconds(Collective collective, const Topology& topology, std::size_t block_bytes,
                           const Rates& rates) {
  const bool crosses = topology.host_count() > 1;
  const double slowest =
      std::max(1 / std::max(rates.memory_bytes_per_second, rates.cache_bytes_per_second),
               least_network_volume(collective, topology) / rates.network_bytes_per_second);
  const double latency = topology.size() == 1 ? 0 : rates.signal_seconds;
  return (crosses ? rates.hop_seconds : latency) + (static_cast<double>(block_bytes) * slowest);
}

LinkLoad busiest_link(const LinkVolumes& volumes, const Island& island) {
  // Peer access through a root complex is slower than copying to and from the host, and much slower
  // between sockets, where all pairs share one link.
  constexpr double kPcieLanes = 0.3;
  constexpr double kLanesBetweenSockets = 0.1;
  LinkLoad busiest;
  const auto consider = [&](const LinkLoad& link) {
    if (link.per_lane() > busiest.per_lane()) busiest = link;
  };
  for (int a = 0; a < island.size(); ++a) {
    double sent = 0;
    double received = 0;
    for (int b = 0; b < island.size(); ++b) {
      if (island.lanes[a][b] == 0) continue;
      sent += volumes[a][b];
      received += volumes[b][a];
      if (island.kind == Island::Kind::kMesh)
        consider({a, b, 1.0 * island.lanes[a][b], volumes[a][b]});
    }
    if (island.kind == Island::Kind::kMesh) continue;
    const double lanes =
        island.kind == Island::Kind::kPcie ? kPcieLanes : std::ranges::max(island.lanes[a]);
    consider({a, -1, lanes, sent});
    consider({-1, a, lanes, received});
  }
  if (island.far_pairs.empty()) return busiest;
  const auto [first, second] = island.far_pairs.front();
  LinkLoad between{first, second, kLanesBetweenSockets};
  for (const auto& [from, to] : island.far_pairs) between.volume += volumes[from][to] / 2;
  consider(between);
  return busiest;
}

LinkVolumes count_peer_traffic(std::span<const Plan> plans, const Topology& topology, int rank) {
  const Island& island = topology.island_of(rank);
  LinkVolumes volumes(island.size(), std::vector<double>(island.size()));
  for (int member = 0; member < island.size(); ++member) {
    const auto holder = [&](const Ref& ref) {
      const int owner = ref.space == Space::kGpuSlot ? ref.index : ref.owner;
      return owner < 0 ? member : island.member_at(topology.local_index(owner));
    };
    const Plan& plan = plans[island.places[member]];
    for (const Step& step : plan.steps) {
      if (!is_kernel(step.engine) || step.source_count == 0) continue;
      const double volume = static_cast<double>(step.extent.chunks) / plan.chunks;
      for (const Ref& source : plan.sources_of(step)) volumes[holder(source)][member] += volume;
      volumes[member][holder(step.target)] += volume;
    }
    volumes[member][member] = 0;
  }
  return volumes;
}

std::vector<HostTraffic> count_traffic(std::span<const Plan> plans, const Topology& topology) {
  std::vector<HostTraffic> traffic(topology.host_count());
  for (int rank = 0; rank < topology.size(); ++rank) {
    for (const Step& step : plans[rank].steps) {
      if (step.action != Action::kSend) continue;
      const int from = topology.host_of(rank);
      const int to = topology.host_of(step.peer);
      if (from == to) continue;
      const double volume = static_cast<double>(step.extent.cells()) / plans[rank].chunks;
      traffic[from].sent += volume;
      traffic[to].received += volume;
    }
  }
  return traffic;
}

}  // namespace accl::plan
