#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "plan/fabric.h"

namespace accl::plan {

// A mesh needs connections to every host, which stops paying beyond a few.
inline constexpr int kMostMeshHosts = 8;

// Which ranks share a host, and so can map each other's slots. Hosts are numbered by their lowest
// rank, and list their ranks in order.
class Topology {
 public:
  // Ranks with equal keys share a host.
  explicit Topology(std::span<const std::uint64_t> host_keys);
  // `hosts` hosts, each with `per_host` consecutive ranks.
  static Topology uniform(int hosts, int per_host);

  int size() const { return static_cast<int>(host_of_.size()); }
  int host_count() const { return static_cast<int>(hosts_.size()); }
  int host_of(int rank) const { return host_of_[rank]; }
  // The rank's place among those of its host.
  int local_index(int rank) const { return local_index_[rank]; }
  std::span<const int> ranks_on(int host) const { return hosts_[host]; }
  std::span<const int> ranks_beside(int rank) const { return ranks_on(host_of(rank)); }
  int fewest_per_host() const { return fewest_; }
  int most_per_host() const { return most_; }

  // Says how each host's GPUs are joined. An empty wiring stands for no peer access.
  void wire(const std::function<Wiring(int host)>& wiring_of);
  // Each kind of host that has an island of several GPUs, once.
  std::span<const Fabric> fabrics() const { return fabrics_; }
  bool all_hosts_have_fabrics() const;
  // Null if the rank's host has none.
  const Fabric* fabric_of(int rank) const;
  // For a rank that has a fabric.
  const Island& island_of(int rank) const { return fabric_of(rank)->island_of(local_index(rank)); }
  // Whether one's kernels may touch the other's memory.
  bool linked(int rank, int other) const;
  bool is_one_island() const;
  // The most that a block may hold to go as packets (plan/packets.h), or zero if none may.
  std::size_t packet_room() const { return packet_room_; }
  void set_packet_room(std::size_t bytes) { packet_room_ = bytes; }
  // Whether some host has the group's GPUs on several NUMA nodes.
  bool spans_numa_nodes() const { return spans_numa_nodes_; }
  void set_spans_numa_nodes(bool spans) { spans_numa_nodes_ = spans; }

 private:
  std::vector<int> host_of_;
  std::vector<int> local_index_;
  std::vector<std::vector<int>> hosts_;
  std::vector<Fabric> fabrics_;
  std::vector<int> fabric_of_;  // For each host; -1 if it has none.
  int fewest_ = 0;
  int most_ = 0;
  std::size_t packet_room_ = 0;
  bool spans_numa_nodes_ = false;
};

}  // namespace accl::plan
