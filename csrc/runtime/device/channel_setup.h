#pragma once

#include "runtime/device/peer_setup.h"

namespace accl::runtime {

// A collective. Gives the group a channel of its own, whose ring the ranks of each host share. A
// rank without a GPU passes kHostMemory.
GroupChannel set_up_channel(const ExecContext& context, ChannelSet& channels,
                            const Placement& placement, int device, const AllGather& all_gather);

}  // namespace accl::runtime
