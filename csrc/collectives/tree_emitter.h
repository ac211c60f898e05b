#pragma once

#include <span>
#include <vector>

#include "collectives/builder.h"
#include "collectives/ntrees/packing.h"
#include "plan/fabric.h"

namespace accl::collectives {

// Each member's parent.
using Parents = std::vector<int>;
inline constexpr int kRoot = -1;
inline constexpr int kLeftOut = -2;

Parents star(int members, int root);

// Some chunks of the message, and the tree that carries them.
struct Flow {
  Parents tree;
  Region source;
  Region target;  // May be empty, on a member that does not want them.
  int cell = 0;   // Where they pass through each member's GPU slot.
};

// Writes the kernel steps that move flows among the ranks of an island. A kernel writes only its
// own GPU slot, and reads its parent's or its children's. All trees advance one level a round.
class TreeEmitter {
 public:
  // `host` is the ranks of the island's host.
  TreeEmitter(Builder& builder, const plan::Island& island, std::span<const int> host);

  int size() const { return static_cast<int>(ranks_.size()); }
  int me() const { return me_; }
  // A flow's place in this rank's GPU slot.
  Region own_cells(const Region& like, int cell) const { return like.on_gpu(ranks_[me_], cell); }

  // Sums every member's source into the root's target, in member order at each step. If `keeps`,
  // the sum is left in the root's cells too.
  void gather(std::span<const Flow> flows, plan::Division division, bool keeps = false);
  // Copies the root's source to every member's target.
  void spread(std::span<const Flow> flows);

 private:
  void sum(const Flow& flow, plan::Division division, bool keeps);
  void wait(int member);
  void end_round();

  Builder& builder_;
  std::vector<int> ranks_;
  int me_;
  int channel_ = plan::kCpuChannels;  // Of the next signal.
  std::vector<bool> awaited_;         // In this round.
};

// How an island's trees are packed.
enum class Packing : std::uint8_t { kSpanning, kFromOne, kFromAll, kOneFromEach };

// Packs once in a process for each mesh, since that takes milliseconds.
const std::vector<WeightedTree>& packed(const Mesh& lanes, Packing packing, int root = 0);

int depth_of(const Parents& tree, int member);
int height_of(const Parents& tree);

}  // namespace accl::collectives
