#pragma once

#include <string>

#include "accl/tuning.h"
#include "plan/topology.h"

// A shape rests only on what all ranks know, and on nothing that differs between a Python job and
// a plain C++ one. Profiles store its words, so they must not change.

#include "cuda/driver/facts.h"
#include "runtime/core/membership.h"

namespace accl::runtime {

bool uses_tcp(const Membership& members);

ClusterShape host_shape(const Membership& members);
// `wired` has the links that work, and `all` each rank's GPU.
ClusterShape device_shape(const Membership& members, const plan::Topology& wired,
                          std::span<const cuda::GpuFacts> all);

std::string describe_shape(const ClusterShape& shape);

}  // namespace accl::runtime
