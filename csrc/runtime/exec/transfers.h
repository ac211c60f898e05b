#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "accl/communicator.h"
#include "runtime/core/operation.h"
#include "runtime/exec/context.h"

// Sends and receives. They take no sequence number, and so are not ordered with collectives.
namespace accl::runtime {

std::unique_ptr<Operation> start_host_transfers(ExecContext& context,
                                                std::vector<Transfer> transfers,
                                                std::chrono::milliseconds timeout);
// For the engine: what the probe would find, if it need not wait.
std::optional<Message> find_message(const ExecContext& context, const Transfer& probe);

}  // namespace accl::runtime
