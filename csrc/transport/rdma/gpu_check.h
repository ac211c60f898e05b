#pragma once

#include <string>

#include "transport/rdma/transport.h"

namespace accl::transport::rdma {

// Moves data between host memory and `memory`, both ways, over a connection from the named rail to
// itself. Throws, saying why, unless all of it arrives: some machines register a GPU's memory and
// then lose what is written to it. It shares nothing with the rank's links, so any thread may call.
void check_gpu(const std::string& rail, const GpuMemory& memory);

}  // namespace accl::transport::rdma
