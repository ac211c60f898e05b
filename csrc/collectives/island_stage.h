#pragma once

#include <optional>
#include <vector>

#include "collectives/algorithms.h"
#include "collectives/tree_emitter.h"

namespace accl::collectives {

// Hybrid's way between a rank's buffers and its host's slots. In each island one member is a
// shard's leader: it alone moves that shard over PCIe, and the others reach it through their
// kernels. A rank that is an island by itself is its own leader, and uses copy engines or the CPU.
class IslandStage {
 public:
  IslandStage(Builder& builder, const plan::Topology& topology, Inner inner);

  // The shard's leader in each island of this host.
  std::vector<int> leaders(int shard) const;
  bool has_emitter() const { return emitter_.has_value(); }

  // Has the island's sum of `input` put in its leader's slot, at `cell`.
  void offer(const Region& input, int cell, int shard);
  // Has `home`, which the leader can read, copied to this rank's `output`.
  void deliver(const Region& home, const Region& output, int cell, int shard);
  // Writes the kernel steps for all of those.
  void finish();

 private:
  Parents tree_for(int shard) const;

  Builder& builder_;
  const plan::Topology& topology_;
  Inner inner_;
  std::optional<TreeEmitter> emitter_;
  std::vector<WeightedTree> trees_;  // The emitter's, by root.
  std::vector<Flow> offers_;
  std::vector<Flow> deliveries_;
};

// Turns the load of a plan in which every rank is its own leader into that of one with islands.
void add_island_load(plan::Load& load, const plan::Shape& shape, const plan::Topology& topology,
                     Inner inner);

}  // namespace accl::collectives
