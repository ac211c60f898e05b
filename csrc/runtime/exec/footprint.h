#pragma once

#include "accl/explain.h"
#include "plan/topology.h"
#include "runtime/core/call.h"

namespace accl::runtime {

// Counts what a rank would hold for a call, from its plan and the sizes of the runtime's own types.
Footprint count_footprint(const plan::Topology& topology, int rank, const Call& call);

}  // namespace accl::runtime
