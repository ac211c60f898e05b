#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "collectives/ntrees/packing.h"

// A packing is made in stages: choose a total weight, which gives each link room for a whole number
// of trees; give the room a direction, if the trees have none; grow trees of weight one in it; then
// make them shallower.
namespace accl::collectives::packing {

constexpr int kMostGpus = 16;

// room[a][b]: how many trees of weight one may go from a to b.
using Room = std::vector<std::vector<int>>;

// Not kept in lowest terms.
struct Ratio {
  std::int64_t over = 0;
  std::int64_t under = 1;

  std::strong_ordering operator<=>(const Ratio& other) const {
    return over * other.under <=> other.over * under;
  }
  bool operator==(const Ratio& other) const { return over * other.under == other.over * under; }
};

enum class Pattern : std::uint8_t { kSpanning, kFromOne, kFromAll };

// A division of the GPUs into groups, which trees cannot avoid crossing.
struct Bottleneck {
  std::vector<int> group_of;
  // Crossings for each unit of weight (with kFromAll, of one root's weight).
  int crossings;

  // The lanes of each linked pair that it separates.
  std::vector<int> links(const Mesh& lanes) const;
  // The weight that can cross it if each lane carries one unit.
  Ratio rate(const Mesh& lanes) const;
};

// The bottleneck of least rate. Trees of any whole weight up to that rate fit, by the theorems of
// Tutte and Nash-Williams (kSpanning) and of Edmonds. The mesh need not be connected.
Bottleneck tightest(const Mesh& lanes, Pattern pattern);

struct Scale {
  int weight;
  // The weight that a lane may carry.
  Ratio per_lane;

  Ratio rate() const { return {weight * per_lane.under, per_lane.over}; }
  Scale times(int factor) const {
    return {weight * factor, {per_lane.over * factor, per_lane.under}};
  }
  Room room(const Mesh& lanes) const;
};

// The scale of highest rate with a weight from `least` to `most`, and the lightest of those.
Scale best_scale(const Mesh& lanes, Pattern pattern, int least, int most);

// Splits each pair's room between its two directions, so that roots[g] trees can grow from each GPU
// g. The room must hold that many spanning trees.
Room orient(const Room& shared, const std::vector<int>& roots);

// Turns around up to `most` units along one shortest path from `from` to `to`. Returns how many.
int reverse_path(Room& room, int from, int to, int most);

struct Growth {
  // Whether a pair's room serves either direction, so that its split is only provisional.
  bool two_way = false;
  // Whether small trees choose first. That tends to give shallower trees, but more distinct ones.
  bool small_first = true;
  // The order in which GPUs join trees.
  std::vector<int> order;
};

// Grows roots[g] spanning trees of weight one from each GPU g. The room must hold them.
std::vector<WeightedTree> grow_trees(Room room, const std::vector<int>& roots,
                                     const Growth& growth);

// Rehangs branches of trees of weight one, within the room, to bring their depth down towards
// `floor`. Two-way room is that of the pair, in both of its entries.
void lift_branches(std::vector<WeightedTree>& trees, const Room& room, bool two_way, int floor);

struct Goal {
  Pattern pattern;
  int most_weight;
  // For kFromOne.
  int root = 0;
  // Whether to leave a common factor in the weights.
  bool keeps_weight = false;
};

// The best packing found at this scale or a small multiple of it.
std::vector<WeightedTree> shallow_trees(const Mesh& lanes, const Goal& goal, const Scale& coarsest);

}  // namespace accl::collectives::packing
