// Every member talks only to its two neighbours. With n members, each phase takes n - 1 hops, and
// sends n - 1 parts in n - 1 messages.

#include <array>

#include "collectives/flat.h"

namespace accl::collectives {
namespace {

void ring_reduce_scatter(Builder& builder, const Team& team, Parts parts, const Region& result,
                         plan::Division division) {
  Region outgoing = parts[team.after(-1)];
  for (int hop = 1; hop < team.size(); ++hop) {
    builder.send(team.ranks[team.after(1)], outgoing);
    const Region& mine = parts[team.after(-1 - hop)];
    outgoing = builder.scratch(mine);
    builder.receive(team.ranks[team.after(-1)], outgoing);
    const bool last = hop + 1 == team.size();
    builder.reduce(std::array{outgoing, mine}, last ? result : outgoing,
                   last ? division : plan::Division::kNone);
  }
}

void ring_all_gather(Builder& builder, const Team& team, Parts parts) {
  for (int hop = 1; hop < team.size(); ++hop) {
    builder.send(team.ranks[team.after(1)], parts[team.after(1 - hop)]);
    builder.receive(team.ranks[team.after(-1)], parts[team.after(-hop)]);
  }
}

FlatCost ring_cost(int members) {
  const double others = members - 1;
  return {.hops = others, .messages = others, .volume = others, .scratch = members - 1};
}

}  // namespace

const Scatterer kRing{ring_reduce_scatter, ring_all_gather, ring_cost};

}  // namespace accl::collectives
