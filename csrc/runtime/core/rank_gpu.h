#pragma once

#include "cuda/driver/facts.h"

namespace accl::runtime {

// What a rank tells the others about its GPU.
struct RankGpu {
  cuda::GpuFacts gpu;  // Its id is zero for none.
  int assumed = -1;    // Its GPU in an assumed machine.
  int switch_lanes = 0;
  int numa_node = -1;
  int channels = 0;    // That its other groups hold.
  int peer_level = 0;  // The strictest plan::PeerLevel holds.
};

}  // namespace accl::runtime
