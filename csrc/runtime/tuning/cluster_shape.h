#pragma once

#include <string>

#include "accl/tuning.h"
#include "plan/topology.h"

// A shape rests only on what all ranks know, and on nothing that differs between a Python job and
// a plain C++ one. Profiles store its words, so they must not change.
namespace accl::runtime {

class Group;
class Member;

// As "AMD EPYC 7763 64-Core Processor with 128 threads".
std::string describe_cpu();
bool uses_tcp(const Group& group);

ClusterShape host_shape(const Group& group);
// A collective. `wired` has the links that work, and `device` may be kHostMemory.
ClusterShape device_shape(Member& member, const plan::Topology& wired, int device);

std::string describe_shape(const ClusterShape& shape);

}  // namespace accl::runtime
