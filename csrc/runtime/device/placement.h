#pragma once

#include "cuda/staging/stream_launcher.h"
#include "plan/machine.h"
#include "runtime/core/progress_engine.h"
#include "transport/network/network.h"
#include "transport/shm/arena.h"

namespace accl::runtime {

// Puts a rank's staging memory and progress thread on its GPU's NUMA node, and has it prefer the
// nearest NICs. Pages that are pinned cannot move, so this comes first. What the system refuses is
// done without. Returns the node, or -1.
int place_near(const cuda::GpuFacts& gpu, const plan::Machine& machine,
               const transport::Arena& arena, transport::Network& network, ProgressEngine& engine);

}  // namespace accl::runtime
