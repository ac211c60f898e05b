#pragma once

#include <cstddef>

#include "plan/topology.h"

// Small CUDA calls travel as packets, in which each 4 bytes of data lie beside 4 of a flag, so that
// a receiver needs no other signal. Each pair of ranks has a ring of them for each direction.
namespace accl::plan {

// A call's header, and then each tile of so many bytes, takes this much of a ring.
inline constexpr std::size_t kPacketHeaderBytes = 128;
inline constexpr std::size_t kPacketTileBytes = 512;

// Whether the rings are on the GPUs. If not, they are in pinned host memory.
inline bool are_packets_on_gpus(const Topology& topology) {
  return topology.is_one_island() && topology.island_of(0).complete();
}

// What all rings take, on one GPU or on the host, in a large channel or a small one.
constexpr std::size_t packet_area_bytes(bool on_gpus, bool is_large) {
  if (on_gpus) return std::size_t{is_large ? 8192U : 256U} << 10;
  return std::size_t{is_large ? 4096U : 512U} << 10;
}

// Zero where the group is too wide for packets.
std::size_t packet_ring_bytes(const Topology& topology, bool is_large);

// The most that a block of one call may hold.
std::size_t packet_room(const Topology& topology, bool is_large);
// The same for an all_to_all, whose pairs decide for themselves. The topology has its room.
std::size_t packet_room_for_pairs(const Topology& topology);

}  // namespace accl::plan
