#pragma once

#include <compare>
#include <cstdint>
#include <string>

#include "plan/cost.h"
#include "plan/plan.h"
#include "plan/topology.h"

// Each algorithm is a pure function that writes one rank's plan.
namespace accl::collectives {

// How hosts exchange data. Rooted collectives use a star for kMesh, a chain for kRing, and a binary
// tree for kTree.
enum class Network : std::uint8_t { kMesh, kRing, kHalving, kTree };

struct Choice {
  Network network = Network::kMesh;
  // Ignore hosts, and run the network algorithm among all ranks.
  bool flat = false;
  // Spend bandwidth to save rounds: do not divide the work among ranks.
  bool one_shot = false;

  auto operator<=>(const Choice&) const = default;
};

// Direct, CPU-Reduce and Hybrid+: one stage inside each host, around one across the network.
// Serves all_reduce, all_gather, reduce_scatter, broadcast and reduce.
plan::Plan hybrid_plan(const plan::Shape& shape, const plan::Topology& topology, int rank,
                       const Choice& choice);
int hybrid_cells(Collective collective, const plan::Topology& topology, const Choice& choice);
plan::Load hybrid_load(const plan::Shape& shape, const plan::Topology& topology,
                       const Choice& choice);

// An all_reduce inside one host in which every rank sums everything.
plan::Plan one_shot_plan(const plan::Shape& shape, int ranks, int rank);

// Moves each block straight to the one rank that wants it: gather, scatter, all_to_all, barrier.
plan::Plan exchange_plan(const plan::Shape& shape, const plan::Topology& topology, int rank);

}  // namespace accl::collectives
