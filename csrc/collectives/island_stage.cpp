#include "collectives/island_stage.h"

#include <algorithm>

#include "base/types.h"

namespace accl::collectives {
namespace {

// A member takes the shard of its own place, and the other shards are dealt round.
int leader_in(const plan::Island& island, int shard) {
  const auto next = std::ranges::lower_bound(island.places, shard);
  const auto below = static_cast<int>(next - island.places.begin());
  return next != island.places.end() && *next == shard ? below : (shard - below) % island.size();
}

// One tree from each member, in their order.
std::vector<WeightedTree> island_trees(const plan::Island& island, Inner inner) {
  if (inner == Inner::kTrees && island.kind == plan::Island::Kind::kMesh) {
    return packed(island.lanes, Packing::kOneFromEach);
  }
  return peer_trees({}, island, {.inner = Inner::kDirect});
}

}  // namespace

IslandStage::IslandStage(Builder& builder, const plan::Topology& topology, Inner inner)
    : builder_(builder), topology_(topology), inner_(inner) {
  if (inner == Inner::kHost) return;
  // An island's sum is stored before any step has seen all the ranks.
  builder.divide_input();
  const int rank = builder.rank();
  const plan::Fabric* fabric = topology.fabric_of(rank);
  if (fabric != nullptr && topology.island_of(rank).size() > 1) {
    emitter_.emplace(builder, topology.island_of(rank), topology.ranks_beside(rank),
                     builder.cells());
    trees_ = island_trees(topology.island_of(rank), inner);
  }
}

std::vector<int> IslandStage::leaders(int shard) const {
  const std::span<const int> local = topology_.ranks_beside(builder_.rank());
  const plan::Fabric* fabric = topology_.fabric_of(builder_.rank());
  if (inner_ == Inner::kHost || fabric == nullptr) return {local.begin(), local.end()};
  std::vector<int> ranks;
  for (const plan::Island& island : fabric->islands()) {
    ranks.push_back(local[island.places[leader_in(island, shard)]]);
  }
  return ranks;
}

Parents IslandStage::tree_for(int shard) const {
  return trees_[leader_in(topology_.island_of(builder_.rank()), shard)].parent;
}

void IslandStage::offer(const Region& input, int cell, int shard) {
  const Region cells = input.in_cells(builder_.rank(), cell);
  if (emitter_) {
    offers_.push_back({tree_for(shard), input, cells, cell});
  } else {
    builder_.stage(input, cells);
  }
}

void IslandStage::deliver(const Region& home, const Region& output, int cell, int shard) {
  if (emitter_) {
    deliveries_.push_back({tree_for(shard), home, output, cell});
  } else {
    builder_.copy(home, output);
  }
}

void IslandStage::finish() {
  if (!emitter_) return;
  builder_.use_kernel(plan::Engine::kKernel);
  emitter_->gather(offers_, plan::Division::kNone);
  builder_.use_kernel(plan::Engine::kLateKernel);
  emitter_->free_all_cells();
  emitter_->spread(deliveries_);
}

void add_island_load(plan::Load& load, const plan::Shape& shape, const plan::Topology& topology,
                     Inner inner) {
  const double blocks = has_blocks(shape.collective) ? topology.size() : 1;
  const double kernels = shape.collective == Collective::kAllReduce ? 2 : 1;
  int smallest = topology.all_hosts_have_fabrics() ? plan::kMostGpus : 1;
  for (const plan::Fabric& fabric : topology.fabrics()) {
    for (const plan::Island& island : fabric.islands()) {
      smallest = std::min(smallest, island.size());
      if (island.size() == 1) continue;
      const plan::Load part =
          tree_load(island_trees(island, inner), island, {Collective::kAllGather});
      // Launching a kernel costs about as much as two rounds.
      load.kernel_rounds = std::max(load.kernel_rounds, kernels * (part.kernel_rounds + 2));
      load.lane_volume =
          std::max(load.lane_volume, kernels * part.lane_volume * blocks / island.size());
    }
  }
  load.memory_volume /= smallest;
  load.pcie_volume /= smallest;
}

}  // namespace accl::collectives
