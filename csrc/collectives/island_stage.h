#pragma once

#include <optional>
#include <vector>

#include "collectives/algorithms.h"
#include "collectives/crew.h"

namespace accl::collectives {

// Hybrid's way between a rank's buffers and its host's slots. In each island one member is a lane's
// porter: it alone moves that lane over PCIe, and the others reach it through their kernels. A rank
// that is an island by itself is its own porter, and uses copy engines or the CPU.
class IslandStage {
 public:
  IslandStage(Builder& builder, const plan::Topology& topology, Inner inner);

  // The lane's porter in each island of this host.
  std::vector<int> porters(int lane) const;
  bool has_crew() const { return crew_.has_value(); }

  // Has the island's sum of `input` put in its porter's slot, at `cell`.
  void offer(const Region& input, int cell, int lane);
  // Has `home`, which the porter can read, copied to this rank's `output`.
  void deliver(const Region& home, const Region& output, int cell, int lane);
  // Writes the kernel steps for all of those.
  void finish();

 private:
  Parents tree_for(int lane) const;

  Builder& builder_;
  const plan::Topology& topology_;
  Inner inner_;
  std::optional<Crew> crew_;
  std::vector<WeightedTree> trees_;  // The crew's, by root.
  std::vector<Flow> offers_;
  std::vector<Flow> deliveries_;
};

// Turns the load of a plan in which every rank is its own porter into that of one with islands.
void add_island_load(plan::Load& load, const plan::Shape& shape, const plan::Topology& topology,
                     Inner inner);

}  // namespace accl::collectives
