#pragma once

#include <vector>

#include "call.h"

namespace accl::nccl {

// Makes a group's calls together. Returns once CUDA calls are enqueued and host calls have ended.
void launch(std::vector<Call> calls);

}  // namespace accl::nccl
