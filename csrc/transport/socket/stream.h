#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "transport/core/poller.h"
#include "transport/socket/address.h"

// Opening stream sockets, and moving a few bytes over them.
namespace accl::transport {

// What the next three throw when the other end has closed the stream in good order.
inline constexpr std::string_view kClosedByPeer = "Connection closed by peer";

// Throws kPeerLost for an errno, or for zero, which stands for the end of the stream.
[[noreturn]] void fail_stream(int number);
// Sends what fits. Returns the bytes sent, and throws kPeerLost if the connection has ended. Call
// it again, with no bytes, for as long as the socket holds any.
std::size_t send_some(Socket& socket, std::span<const std::byte> bytes);
// The same for receiving.
std::size_t receive_some(Socket& socket, std::span<std::byte> bytes);

// Both are all zero if the socket has no such IP address. A reset does not lose the peer's.
Address own_address(int fd);
Address peer_address(int fd);

// Has the kernel ask, after this much silence, whether the other end is still there.
void probe_when_idle(const Socket& socket, int seconds);
// Has closing the socket reset its connection, which no peer takes for the end of this process.
void reset_on_close(const Socket& socket);

struct TcpListener {
  std::vector<Fd> fds;
  std::uint16_t port = 0;
};

// Listens on one port at each of the addresses, which need not be up. Port 0 asks for a free one
// within ACCL_PORT_RANGE. Any other must be free, or else there are no descriptors.
TcpListener listen_on_tcp(std::span<const Address> addresses, std::uint16_t port);

// Starts to connect. Empty, with errno set, if that fails at once. Throws if descriptors run out.
Fd connect_on_tcp(const Route& route, std::uint16_t port);

}  // namespace accl::transport
