#pragma once

#include <algorithm>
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
// Each member's parent is the one before it, round the circle.
Parents chain(int members, int root);

// Some chunks of the message, and the tree that carries them.
struct Flow {
  Parents tree;
  Region source;
  Region target;  // May be empty, on a member that does not want them.
  int cell = 0;   // Where they pass through each member's GPU slot, unless they are pushed.
};

// Writes the kernel steps that move flows among the ranks of an island. All trees advance one level
// a round.
//
// Over NVLink a kernel writes only its own GPU slot, and reads its parent's or its children's. Over
// PCIe, where a read waits for its answer and a write does not, it pushes into theirs instead.
class TreeEmitter {
 public:
  // `host` is the ranks of the island's host. Pushing takes more cells, and is not done where that
  // would take more than `most_cells`.
  TreeEmitter(Builder& builder, const plan::Island& island, std::span<const int> host,
              int most_cells);

  int size() const { return static_cast<int>(ranks_.size()); }
  int me() const { return me_; }
  // By the member that has had most pushed to it.
  int cells_used() const { return std::ranges::max(free_cells_); }
  // For steps that run only once those so far are over on all members.
  void free_all_cells() { free_cells_.assign(size(), 0); }

  // Sums every member's source into the root's target, in member order at each step. If `keeps`,
  // it returns each flow's sum as a source for spread().
  std::vector<Region> gather(std::span<const Flow> flows, plan::Division division,
                             bool keeps = false);
  // Copies the root's source to every member's target.
  void spread(std::span<const Flow> flows);

 private:
  // Where one flow's chunks lie for each member.
  struct Cells {
    std::vector<Region> own;   // What the member has staged, summed or received for itself.
    std::vector<Region> edge;  // What passes between the member and its parent.
  };

  std::vector<Cells> lay_out(std::span<const Flow> flows, bool goes_up, bool keeps);
  Region sum(const Flow& flow, const Cells& cells, plan::Division division, bool keeps);
  // Members start at different flows, so that they do not all turn to one GPU at once.
  std::size_t rotated(std::size_t place, std::size_t count) const {
    return (place + (count * me_ / size())) % count;
  }
  void wait(int member);
  void end_round();

  Builder& builder_;
  std::vector<int> ranks_;
  int me_;
  int most_cells_;                    // Zero where it never pushes.
  std::vector<int> free_cells_;       // Each member's first.
  bool pushes_ = false;               // The flows that were laid out last.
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
