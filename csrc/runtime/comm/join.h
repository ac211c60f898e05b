#pragma once

#include <memory>

#include "accl/communicator.h"

namespace accl::runtime {

class CommImpl;

// Takes this thread through a group's start-up. Whatever stops it, the other ranks hear at once.
std::unique_ptr<CommImpl> join(const UniqueId& id, int rank, int size, const Config& config);

}  // namespace accl::runtime
