#pragma once

#include <memory>

#include "runtime/device/transfer_slices.h"
#include "runtime/exec/context.h"

namespace accl::runtime {

std::unique_ptr<Operation> start_device_transfers(ExecContext& context,
                                                  std::shared_ptr<const DeviceTransfers> transfers,
                                                  std::chrono::milliseconds timeout);

}  // namespace accl::runtime
