#pragma once

#include "cuda/feeder.h"
#include "plan/machine.h"

namespace accl::runtime {

class Endpoint;

// Puts a rank's staging memory and progress thread on its GPU's NUMA node, and has it prefer the
// nearest NICs. Pages that are pinned cannot move, so this comes first. What the system refuses is
// done without.
void place_near(const cuda::GpuFacts& gpu, const plan::Machine& machine, Endpoint& endpoint);

}  // namespace accl::runtime
