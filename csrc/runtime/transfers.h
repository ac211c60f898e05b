#pragma once

#include <memory>
#include <vector>

#include "accl/communicator.h"
#include "runtime/operation.h"
#include "runtime/transfer_slices.h"

// Sends and receives. They take no sequence number, and so are not ordered with collectives.
namespace accl::runtime {

class Group;

std::unique_ptr<Operation> start_host_transfers(Group& group, std::vector<Transfer> transfers,
                                                std::chrono::milliseconds timeout);

std::unique_ptr<Operation> start_device_transfers(Group& group,
                                                  std::shared_ptr<const DeviceTransfers> transfers,
                                                  std::chrono::milliseconds timeout);

}  // namespace accl::runtime
