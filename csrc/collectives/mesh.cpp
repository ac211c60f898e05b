// Every member talks to every other. With n members, each phase takes one hop, and sends n - 1
// parts in n - 1 messages.

#include "collectives/flat.h"

namespace accl::collectives {
namespace {

// Members start with different peers, so that no one's link takes all the first messages.
void sum_from_all(Builder& builder, const Team& team, const Region& mine, const Region& result,
                  plan::Division division) {
  std::vector<Region> sources(team.size(), mine);
  for (int offset = 1; offset < team.size(); ++offset) {
    const int from = team.after(-offset);
    sources[from] = builder.scratch(mine);
    builder.receive(team.ranks[from], sources[from]);
  }
  builder.reduce(sources, result, division);
}

void mesh_reduce_scatter(Builder& builder, const Team& team, Parts parts, const Region& result,
                         plan::Division division) {
  for (int offset = 1; offset < team.size(); ++offset) {
    builder.send(team.ranks[team.after(offset)], parts[team.after(offset)]);
  }
  sum_from_all(builder, team, parts[team.me], result, division);
}

void send_to_all(Builder& builder, const Team& team, const Region& region) {
  for (int offset = 1; offset < team.size(); ++offset) {
    builder.send(team.ranks[team.after(offset)], region);
  }
}

void mesh_all_gather(Builder& builder, const Team& team, Parts parts) {
  send_to_all(builder, team, parts[team.me]);
  for (int offset = 1; offset < team.size(); ++offset) {
    builder.receive(team.ranks[team.after(-offset)], parts[team.after(-offset)]);
  }
}

FlatCost mesh_cost(int members) {
  const double others = members - 1;
  return {.hops = 1, .messages = others, .volume = others, .scratch = members - 1};
}

}  // namespace

const Scatterer kMesh{mesh_reduce_scatter, mesh_all_gather, mesh_cost};

void mesh_all_reduce(Builder& builder, const Team& team, const Region& source, const Region& result,
                     plan::Division division) {
  // The result may be the source's memory, which the sends would still be reading.
  const Region mine = builder.scratch(source);
  builder.copy(source, mine);
  send_to_all(builder, team, mine);
  sum_from_all(builder, team, mine, result, division);
  if (team.me != 0 && !result.empty()) builder.mark_duplicate();
}

FlatCost mesh_all_reduce_cost(int members) {
  FlatCost total = mesh_cost(members);
  ++total.scratch;
  return total;
}

}  // namespace accl::collectives
