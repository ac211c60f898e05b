#pragma once

#include <set>
#include <span>
#include <string>

#include "plan/plan.h"
#include "plan/topology.h"

namespace accl::plan {

// Runs all ranks' plans for one slice on paper, out of place and in place, and throws an Error that
// names the rank, the step and the cause of the first fault. What it proves holds for slices of any
// length and blocks of uneven sizes. Each rank has a shape, since `in_place` may differ.
//
// Returns the orders in which a reduction adds ranks. "((0+2)+1)" is a step that adds 0 and 2, then
// one that adds 1. Square brackets mark what is rounded to be stored narrow.
std::set<std::string> check_plans(std::span<const Shape> shapes, const Topology& topology,
                                  std::span<const Plan> plans);

}  // namespace accl::plan
