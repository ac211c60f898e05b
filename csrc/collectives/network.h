#pragma once

#include "collectives/algorithms.h"
#include "collectives/flat.h"

// The stage between hosts: which flat algorithm a Choice stands for, and what it costs.
namespace accl::collectives {

const Scatterer& scatterer_of(Network network);
const TreeShape& tree_of(Network network);

// The chunks that network_all_reduce needs a region to have.
int all_reduce_parts(const Choice& choice, int members);

void network_all_reduce(Builder& builder, const Team& team, const Choice& choice,
                        const Region& source, const Region& result, plan::Division division);

// The whole stage's cost for one team, with volume and scratch in chunks.
FlatCost network_cost(Collective collective, const Choice& choice, int members);

}  // namespace accl::collectives
