#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "plan/plan.h"
#include "plan/topology.h"

namespace accl::plan {

// What a call asks of the busiest rank and host. Volumes are multiples of a block's size.
struct Load {
  double signals = 0;        // Rounds of signals inside a host, one after another.
  double hops = 0;           // Network messages, one after another.
  double messages = 0;       // Messages that a rank sends or receives for each slice.
  double memory_volume = 0;  // What a rank's CPU and copy engines read.
  // The part of that which caches may not hold: a host call's own input and output, each byte of
  // which counts as half a copy. Slots are used again at once, and stay in the caches.
  double buffer_volume = 0;
  double converted_volume = 0;  // What a rank's CPU rounds or widens, as float32.
  double pcie_volume = 0;       // What leaves or enters a rank's GPU, whichever is more.
  double slot_volume = 0;  // What passes through a rank's slots, and so fixes the number of slices.
  double network_volume = 0;  // What leaves or enters a host, whichever is more.
  double socket_volume = 0;   // The part of that which one rank carries.
  double kernel_rounds = 0;   // Rounds of signals among kernels.
  double lane_volume = 0;     // What the busiest link between GPUs carries on each of its lanes.
  double gpu_volume = 0;      // What a kernel reads and writes in its own GPU's memory.
  bool staged = false;        // Whether a stream hands its data to the CPU, and waits for it.
};

// The large slots of a host call and of a CUDA call, of which this many are in flight.
inline constexpr std::size_t kPoolSlotBytes = 3 << 20;
inline constexpr std::size_t kPinnedSlotBytes = 4 << 20;
inline constexpr std::uint32_t kLargeSlots = 8;

// A nominal machine. These are constants, since every rank must reach the same choice.
struct Rates {
  double call_seconds = 0;  // In the caller's API. It is the same for every plan.
  double signal_seconds = 0.4e-6;
  double hop_seconds = 30e-6;
  double message_seconds = 6e-6;
  double memory_bytes_per_second = 12e9;
  double cache_bytes_per_second = 12e9;  // Of a copy that stays in the caches.
  double cache_bytes = 4 << 20;          // A rank's share of them.
  double conversion_bytes_per_second = 12e9;
  double pcie_bytes_per_second = 12e9;  // One way.
  double network_bytes_per_second = 1.25e9;
  double socket_bytes_per_second = 1.5e9;  // What a core can both send and receive.
  double kernel_round_seconds = 2.5e-6;
  double staging_seconds = 25e-6;
  double lane_bytes_per_second = 25e9;  // One NVLink, one way.
  double gpu_bytes_per_second = 1.5e12;
};

double predict_seconds(const Load& load, std::size_t block_bytes, const Rates& rates = {});

// The least that any algorithm sends out of, or into, the busiest host.
double least_network_volume(Collective collective, const Topology& topology);
double lower_bound_seconds(Collective collective, const Topology& topology, std::size_t block_bytes,
                           const Rates& rates = {});

// volumes[from][to], between an island's members.
using LinkVolumes = std::vector<std::vector<double>>;

// A mesh has a link for each pair. Otherwise a GPU has one link, and the other end is -1.
struct LinkLoad {
  int source = -1;
  int target = -1;
  double lanes = 1;  // Peer access over PCIe counts as part of a lane.
  double volume = 0;

  double per_lane() const { return volume / lanes; }
};

LinkLoad busiest_link(const LinkVolumes& volumes, const Island& island);
// What kernels move inside the island of `rank`, counted from the plans of its host's ranks.
LinkVolumes count_peer_traffic(std::span<const Plan> plans, const Topology& topology, int rank);

struct HostTraffic {
  double sent = 0;
  double received = 0;
};

// The volume on each host's link, counted from every rank's plan.
std::vector<HostTraffic> count_traffic(std::span<const Plan> plans, const Topology& topology);

}  // namespace accl::plan
