#pragma once

#include <string>

namespace accl::bench {

// Moves the calling thread, and so the threads and sockets that it makes, to a network namespace.
// An empty path leaves it where it is.
void enter_netns(const std::string& path);

// Bytes sent so far on the calling thread's network interfaces, loopback aside.
double bytes_sent();

}  // namespace accl::bench
