#include "collectives/network.h"

#include "base/types.h"

namespace accl::collectives {

const Scatterer& scatterer_of(Network network) {
  if (network == Network::kRing) return kRing;
  return network == Network::kMesh ? kMesh : kHalving;
}

const TreeShape& tree_of(Network network) {
  if (network == Network::kRing) return kChain;
  return network == Network::kMesh ? kStar : kBinaryTree;
}

namespace {

bool is_mesh_one_shot(const Choice& choice) {
  return choice.one_shot && choice.network == Network::kMesh;
}

bool scatters(const Choice& choice) {
  return choice.network != Network::kTree && !is_mesh_one_shot(choice);
}

}  // namespace

int all_reduce_parts(const Choice& choice, int members) { return scatters(choice) ? members : 1; }

void network_all_reduce(Builder& builder, const Team& team, const Choice& choice,
                        const Region& source, const Region& result, plan::Division division) {
  if (is_mesh_one_shot(choice)) {
    mesh_all_reduce(builder, team, source, result, division);
  } else if (!scatters(choice)) {
    tree_reduce(builder, team, kBinaryTree, 0, source, result, division);
    tree_broadcast(builder, team, kBinaryTree, 0, result);
  } else {
    std::vector<Region> sources;
    std::vector<Region> results;
    for (int member = 0; member < team.size(); ++member) {
      sources.push_back(source.part(member, 1));
      results.push_back(result.part(member, 1));
    }
    const Scatterer& scatterer = scatterer_of(choice.network);
    scatterer.reduce_scatter(builder, team, sources, results[team.me], division);
    scatterer.all_gather(builder, team, results);
  }
}

FlatCost network_cost(Collective collective, const Choice& choice, int members) {
  if (members == 1) return {};
  FlatCost cost;
  if (is_rooted(collective)) {
    cost = tree_cost(tree_of(choice.network), members);
  } else if (collective != Collective::kAllReduce) {
    cost = scatterer_of(choice.network).cost(members);
  } else if (is_mesh_one_shot(choice)) {
    cost = mesh_all_reduce_cost(members);
  } else if (scatters(choice)) {
    cost = scatterer_of(choice.network).cost(members);
    // The phases mirror each other, and in one of them a member sends just the others' parts.
    cost = {2 * cost.hops, 2 * cost.messages, cost.volume + members - 1, cost.scratch};
  } else {
    cost = tree_cost(kBinaryTree, members);
    // A member below the root also sends to its parent.
    const double edges = cost.volume + (members > 4 ? 1 : 0);
    cost = {2 * cost.hops, edges, edges, cost.scratch};
  }
  if (!is_reduction(collective)) cost.scratch = 0;
  return cost;
}

}  // namespace accl::collectives
