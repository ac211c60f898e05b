#include "plan/packets.h"

#include <algorithm>

#include "base/numbers.h"

namespace accl::plan {

std::size_t packet_ring_bytes(const Topology& topology, bool is_large) {
  // Beyond this, ranks that all poll each other's packets over PCIe are slower than CPU-Reduce.
  constexpr std::size_t kMostOnHost = 8;
  const std::size_t ranks = topology.size();
  const bool on_gpus = are_packets_on_gpus(topology);
  if (topology.host_count() > 1 || ranks == 1 || (!on_gpus && ranks > kMostOnHost)) return 0;
  const std::size_t rings = (ranks - 1) * (on_gpus ? 1 : ranks);
  return round_down(packet_area_bytes(on_gpus, is_large) / rings, kPacketHeaderBytes);
}

std::size_t packet_room(const Topology& topology, bool is_large) {
  const std::size_t ring_bytes = packet_ring_bytes(topology, is_large);
  if (ring_bytes == 0) return 0;
  // From here the doubled bytes cost more than the rounds that they save.
  std::size_t most = (topology.size() == 2 ? 512 : 128) * kKiB;
  if (!are_packets_on_gpus(topology)) most = 32 * kKiB;
  // Two launches may be in a ring at once.
  return std::min(most, round_down(((ring_bytes / 2) - kPacketHeaderBytes) / 2, kPacketTileBytes));
}

std::size_t packet_room_for_pairs(const Topology& topology) {
  if (are_packets_on_gpus(topology)) return std::min(64 * kKiB, topology.packet_room());
  // All pairs poll one memory, so staging is quicker from about this much in all.
  constexpr std::size_t kMostInAll = 96 * kKiB;
  const std::size_t ranks = topology.size();
  const std::size_t share = round_up(kMostInAll / (ranks * (ranks - 1)), kPacketTileBytes);
  return std::min({16 * kKiB, share, topology.packet_room()});
}

}  // namespace accl::plan
