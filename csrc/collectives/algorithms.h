#pragma once

#include <compare>
#include <cstdint>
#include <string>

#include "collectives/ntrees/packing.h"
#include "plan/cost.h"
#include "plan/plan.h"
#include "plan/topology.h"

// Each algorithm is a pure function that writes one rank's plan.
namespace accl::collectives {

// How hosts exchange data. Rooted collectives use a star for kMesh, a chain for kRing, and a binary
// tree for kTree.
enum class Network : std::uint8_t { kMesh, kRing, kHalving, kTree };

// How data moves among a host's ranks.
enum class Inner : std::uint8_t {
  kHost,        // Through slots in host memory.
  kDirect,      // Kernels reach every other GPU of their island.
  kRing,        // Kernels pass it round their island, each to its next.
  kTrees,       // Kernels pass it along trees packed onto NVLinks.
  kPackets,     // Kernels write data and flags together, with or without peer access.
  kRegistered,  // As kDirect, but straight between the callers' buffers.
};

struct Choice {
  Network network = Network::kMesh;
  // Ignore hosts, and run the network algorithm among all ranks.
  bool flat = false;
  // Spend bandwidth to save rounds: do not divide the work among ranks.
  bool one_shot = false;
  Inner inner = Inner::kHost;
  // For CPU-Reduce on one host: a rank's GPU adds its own block to the sum of the others. It serves
  // reduce_scatter, and a one-shot all_reduce of two ranks.
  bool keeps_own_block = false;

  auto operator<=>(const Choice&) const = default;
};

// Direct, CPU-Reduce and Hybrid+: one stage inside each host, around one across the network.
// Serves all_reduce, all_gather, reduce_scatter, broadcast and reduce.
plan::Plan hybrid_plan(const plan::Shape& shape, const plan::Topology& topology, int rank,
                       const Choice& choice);
int hybrid_cells(const plan::Shape& shape, const plan::Topology& topology, const Choice& choice);
plan::Load hybrid_load(const plan::Shape& shape, const plan::Topology& topology,
                       const Choice& choice);

// Direct, the ring and N-trees, where all ranks are in one island. They serve the same five
// collectives, but the ring none that has a root.
plan::Plan peer_plan(const plan::Shape& shape, const plan::Topology& topology, int rank,
                     const Choice& choice);
std::vector<WeightedTree> peer_trees(const plan::Shape& shape, const plan::Island& island,
                                     const Choice& choice);
plan::Load peer_load(const plan::Shape& shape, const plan::Island& island, const Choice& choice);
plan::Load tree_load(std::span<const WeightedTree> trees, const plan::Island& island,
                     const plan::Shape& shape);
// Uses no slot. Serves all_reduce, all_gather and reduce_scatter, without a premultiplier.
plan::Plan registered_plan(const plan::Shape& shape, int ranks, int rank);

// Any collective, among kernels that each reach all the others.
plan::Plan one_hop_plan(const plan::Shape& shape, int ranks, int rank);
// Of that plan, run as packets.
plan::Load packet_load(const plan::Shape& shape, const plan::Topology& topology);

// An all_reduce inside one host in which every rank sums everything.
plan::Plan one_shot_plan(const plan::Shape& shape, int ranks, int rank);
// The same for two GPUs, each of which adds its own input as the other's comes in.
plan::Plan swap_plan(const plan::Shape& shape, int rank);

// An all_reduce or a reduce_scatter in one host's memory, in which ranks add to each share in turn.
// It is chosen as a ring that is not flat.
bool can_add_in_turn(const plan::Shape& shape, const plan::Topology& topology);
plan::Plan in_turn_plan(const plan::Shape& shape, int ranks, int rank);
plan::Load in_turn_load(const plan::Shape& shape, int ranks);
inline bool adds_in_turn(const Choice& choice, const plan::Topology& topology) {
  return choice.network == Network::kRing && !choice.flat && topology.host_count() == 1;
}

// Moves each block straight to the one rank that wants it: gather, scatter, all_to_all, barrier.
plan::Plan exchange_plan(const plan::Shape& shape, const plan::Topology& topology, int rank);

}  // namespace accl::collectives
