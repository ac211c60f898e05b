#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "collectives/builder.h"

// Flat algorithms treat all members of a team alike, and use only messages. They never write to
// what they are given to reduce, unless it is also the result.
namespace accl::collectives {

struct Team {
  std::vector<int> ranks;
  int me = 0;  // An index into `ranks`.

  int size() const { return static_cast<int>(ranks.size()); }
  // The index `offset` places after this member's, round the team.
  int after(int offset) const { return (((me + offset) % size()) + size()) % size(); }
};

// One part for each member. A part may be empty.
using Parts = std::span<const Region>;

// What one phase costs its busiest member. Volumes and scratch are in parts where the phase has
// parts, and otherwise in multiples of the whole region.
struct FlatCost {
  double hops = 0;
  double messages = 0;
  double volume = 0;
  int scratch = 0;
};

// The two halves of a bandwidth-optimal allreduce.
struct Scatterer {
  // Sums every member's parts[me] into `result`.
  void (*reduce_scatter)(Builder&, const Team&, Parts, const Region& result, plan::Division);
  // Starts with parts[me] filled, and fills the rest.
  void (*all_gather)(Builder&, const Team&, Parts);
  FlatCost (*cost)(int members);
};

// Members are numbered from the root, which is 0. A parent's number is below its children's.
struct TreeShape {
  int (*parent)(int member);
  std::vector<int> (*children)(int member, int members);
};

extern const Scatterer kMesh;  // Sums in the team's order, in one step.
extern const Scatterer kRing;
extern const Scatterer kHalving;  // Needs the parts side by side: in a slot, if they are blocks.

extern const TreeShape kStar;  // Sums in the team's order, in one step.
extern const TreeShape kChain;
extern const TreeShape kBinaryTree;

// `result` is used on the root only.
void tree_reduce(Builder& builder, const Team& team, const TreeShape& shape, int root,
                 const Region& source, const Region& result, plan::Division division);
void tree_broadcast(Builder& builder, const Team& team, const TreeShape& shape, int root,
                    const Region& region);
FlatCost tree_cost(const TreeShape& shape, int members);

// Everyone sends everything to everyone, and sums it in the team's order: one hop.
void mesh_all_reduce(Builder& builder, const Team& team, const Region& source, const Region& result,
                     plan::Division division);
FlatCost mesh_all_reduce_cost(int members);

}  // namespace accl::collectives
