#pragma once

#include "runtime/core/membership.h"
#include "transport/tcp/spares.h"

namespace accl::runtime {

// For a group whose ranks have just been assigned. Sees to it that two of them can reach each other
// if either can dial the other. Every rank comes to the same view of who may be out of reach.
void cross_nat(const Membership& group, transport::Spares& spares);

}  // namespace accl::runtime
