#pragma once

#include <memory>
#include <vector>

#include "accl/communicator.h"
#include "runtime/core/operation.h"

// Sends and receives. They take no sequence number, and so are not ordered with collectives.

#include "runtime/exec/context.h"

namespace accl::runtime {

std::unique_ptr<Operation> start_host_transfers(ExecContext& context,
                                                std::vector<Transfer> transfers,
                                                std::chrono::milliseconds timeout);

}  // namespace accl::runtime
