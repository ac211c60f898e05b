// Streams that never leave this process.

#pragma once

#include <sys/socket.h>

#include <array>
#include <memory>

#include "fuzz.h"
#include "transport/core/poller.h"

namespace accl::fuzz {

// The code under test gets `near`, and the input goes into `far`.
struct Stream {
  Stream() {
    std::array<int, 2> ends{};
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) == 0);
    near = Fd::try_open([&] { return ends[0]; });
    far = Fd::try_open([&] { return ends[1]; });
  }

  Fd near;
  Fd far;
};

// What does not fit, or has no reader, is dropped.
inline void feed(const Fd& end, std::span<const std::byte> bytes) {
  send(end.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

}  // namespace accl::fuzz
