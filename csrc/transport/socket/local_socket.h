#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/fd.h"

// Unix sockets in the abstract namespace, which leave nothing behind and reach only the processes
// that share this kernel and network namespace. Such a socket has no permissions, so both ends
// check that the other is this user's.
namespace accl::transport {

enum class Framing : std::uint8_t { kStream, kPackets };

// Empty if the name is taken.
Fd listen_locally(std::uint64_t name, Framing framing);
// Empty, with errno set, if no one listens under that name, its queue is full (EAGAIN), or it is
// another user's.
Fd connect_locally(std::uint64_t name, Framing framing);

// The next waiting connection of any listening socket; empty if there is none. Another user's
// connections to a Unix socket are closed.
Fd accept_next(int listener);

// Returns false if the socket is full or its peer has gone.
bool send_packet(int socket, std::span<const std::byte> bytes, std::span<const int> fds);

struct Packet {
  std::size_t size = 0;  // Zero when the peer has closed.
  std::vector<Fd> fds;
  bool lost_fds = false;  // This process had no room for them all.
};

// Nothing if no packet is waiting.
std::optional<Packet> receive_packet(int socket, std::span<std::byte> bytes);

}  // namespace accl::transport
