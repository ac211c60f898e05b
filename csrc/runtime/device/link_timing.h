#pragma once

#include <functional>
#include <map>
#include <vector>

#include "collectives/selector.h"
#include "runtime/device/peer_setup.h"

namespace accl::runtime {

// Runs an all_reduce of so many bytes under those rules, and waits for it.
using TimedSum =
    std::function<void(const collectives::Demand&, const std::vector<Rule>&, std::size_t bytes)>;

// A collective, for GPUs that reach each other over PCIe. No description of a machine says how well
// that works, so this times each way. Returns Policy::slowdowns, which are the same on all ranks.
std::map<collectives::Inner, double> time_links(const collectives::Selector& selector,
                                                const TimedSum& sum, const AllGather& all_gather,
                                                bool logs);

}  // namespace accl::runtime
