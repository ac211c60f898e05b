#include "plan/cost.h"

#include <algorithm>

namespace accl::plan {

double predict_seconds(const Load& load, std::size_t block_bytes, const Rates& rates) {
  const auto bytes = static_cast<double>(block_bytes);
  const double latency = (load.signals * rates.signal_seconds) + (load.hops * rates.hop_seconds) +
                         (load.messages * rates.message_seconds);
  // Slices overlap the stages, so the slowest sets the pace.
  const double on_cpu = (load.memory_volume / rates.memory_bytes_per_second) +
                        (load.socket_volume / rates.socket_bytes_per_second);
  return latency + (bytes * std::max(on_cpu, load.network_volume / rates.network_bytes_per_second));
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
  return predict_seconds({.signals = crosses || topology.size() == 1 ? 0.0 : 1.0,
                          .hops = crosses ? 1.0 : 0.0,
                          .memory_volume = 1,
                          .network_volume = least_network_volume(collective, topology)},
                         block_bytes, rates);
}

std::vector<HostTraffic> count_traffic(std::span<const Plan> plans, const Topology& topology) {
  std::vector<HostTraffic> traffic(topology.host_count());
  for (int rank = 0; rank < topology.size(); ++rank) {
    for (const Step& step : plans[rank].steps) {
      if (step.action != Action::kSend) continue;
      const int from = topology.host_of(rank);
      const int to = topology.host_of(step.peer);
      if (from == to) continue;
      const double volume = static_cast<double>(step.extent.chunks) / plans[rank].chunks;
      traffic[from].sent += volume;
      traffic[to].received += volume;
    }
  }
  return traffic;
}

}  // namespace accl::plan
