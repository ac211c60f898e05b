#pragma once

#include <cstdint>
#include <string>

namespace accl {

// What messages call this host: NCCL_HOSTID, or else the system's name for it.
std::string host_name();

// The same for all containers on a machine, and different on any other but its clones.
std::uint64_t machine_id();

// The calling thread's. Abstract Unix sockets and loopback reach only this far.
std::uint64_t network_namespace();

}  // namespace accl
