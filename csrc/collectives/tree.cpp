// Reduce up a tree, or broadcast down it. The whole region crosses each edge once, so a phase takes
// as many hops as the tree is deep, and a member moves the region once for each child.

#include <algorithm>
#include <numeric>

#include "collectives/flat.h"

namespace accl::collectives {
namespace {

std::vector<int> numbers(int first, int end) {
  std::vector<int> list(std::max(0, end - first));
  std::iota(list.begin(), list.end(), first);
  return list;
}

// This member's neighbours, as indices into the team.
struct Place {
  int parent = -1;
  std::vector<int> children;
};

Place place_in(const Team& team, const TreeShape& shape, int root) {
  const int member = team.after(-root);
  Place place{.children = shape.children(member, team.size())};
  if (member != 0) place.parent = (shape.parent(member) + root) % team.size();
  for (int& child : place.children) child = (child + root) % team.size();
  return place;
}

}  // namespace

const TreeShape kStar{
    [](int) { return 0; },
    [](int member, int members) { return numbers(1, member == 0 ? members : 0); }};

const TreeShape kChain{
    [](int member) { return member - 1; },
    [](int member, int members) { return numbers(member + 1, std::min(member + 2, members)); }};

const TreeShape kBinaryTree{[](int member) { return (member - 1) / 2; },
                            [](int member, int members) {
                              return numbers((2 * member) + 1, std::min((2 * member) + 3, members));
                            }};

void tree_reduce(Builder& builder, const Team& team, const TreeShape& shape, int root,
                 const Region& source, const Region& result, plan::Division division) {
  Place place = place_in(team, shape, root);
  Region sum = source;
  if (!place.children.empty()) {
    place.children.push_back(team.me);
    std::ranges::sort(place.children);
    std::vector<Region> sources;
    for (const int member : place.children) {
      if (member != team.me) {
        sum = builder.scratch(source);
        builder.receive(team.ranks[member], sum);
      }
      sources.push_back(member == team.me ? source : sum);
    }
    const bool last = place.parent < 0;
    builder.reduce(sources, last ? result : sum, last ? division : plan::Division::kNone);
  }
  if (place.parent >= 0) builder.send(team.ranks[place.parent], sum);
}

void tree_broadcast(Builder& builder, const Team& team, const TreeShape& shape, int root,
                    const Region& region) {
  const Place place = place_in(team, shape, root);
  if (place.parent >= 0) builder.receive(team.ranks[place.parent], region);
  for (const int child : place.children) builder.send(team.ranks[child], region);
}

FlatCost tree_cost(const TreeShape& shape, int members) {
  int depth = 0;
  for (int member = members - 1; member != 0; member = shape.parent(member)) ++depth;
  const auto fan = static_cast<int>(shape.children(0, members).size());
  return {.hops = 1.0 * depth, .messages = 1.0 * fan, .volume = 1.0 * fan, .scratch = fan};
}

}  // namespace accl::collectives
