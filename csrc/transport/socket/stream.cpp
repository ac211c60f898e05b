#include "transport/socket/stream.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/error.h"
#include "base/settings.h"
#include "base/token.h"

namespace accl::transport {
namespace {

constexpr int kIdleSeconds = 20;
constexpr int kSecondsBetweenProbes = 5;
constexpr int kProbes = 3;
constexpr std::uint32_t kMostPortRetries = 16;

void set_option(const Fd& fd, int level, int name, int value) {
  setsockopt(fd.get(), level, name, &value, sizeof value);
}

Fd open_tcp(int family) {
  Fd fd =
      Fd::try_open([&] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!fd) return fd;
  // On callers too, or the port that the kernel lends to one could not be listened on.
  set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
  set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  // Keeps a NAT from forgetting an idle connection, and ends one whose other end is no more.
  // Accepted connections inherit these.
  set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, kIdleSeconds);
  set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, kSecondsBetweenProbes);
  set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, kProbes);
  return fd;
}

int attach(int (*call)(int, const sockaddr*, socklen_t), const Fd& fd, const Address& address,
           std::uint16_t port) {
  sockaddr_storage storage{};
  const socklen_t size = address.to_sockaddr(port, storage);
  return call(fd.get(), reinterpret_cast<const sockaddr*>(&storage), size);
}

Fd try_listen(const Address& address, std::uint16_t port) {
  Fd fd = open_tcp(address.is_v4() ? AF_INET : AF_INET6);
  if (!fd) return fd;
  // Whatever NCCL_SOCKET_FAMILY says, MASTER_ADDR may be an IPv4 address.
  if (!address.is_v4()) set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  set_option(fd, IPPROTO_IP, IP_FREEBIND, 1);  // For an address whose link is not up yet.
  if (attach(bind, fd, address, port) != 0 || listen(fd.get(), SOMAXCONN) != 0) return {};
  return fd;
}

// Has no descriptors, with errno set, unless every address could be bound.
TcpListener try_listen(std::span<const Address> addresses, std::uint16_t port) {
  TcpListener listener{.port = port};
  for (const Address& address : addresses) {
    // Two interfaces can have one address.
    const auto first = std::ranges::find(addresses, address.bytes, &Address::bytes);
    if (&*first != &address) continue;
    Fd fd = try_listen(address, listener.port);
    if (!fd) return {};
    sockaddr_in6 bound{};  // The port lies at the same offset in both families.
    socklen_t size = sizeof bound;
    getsockname(fd.get(), reinterpret_cast<sockaddr*>(&bound), &size);
    listener.port = ntohs(bound.sin6_port);
    listener.fds.push_back(std::move(fd));
  }
  return listener;
}

// After a reset only SO_PEERNAME still has the address, and it wants that address's exact size.
int get_last_peer_name(int fd, sockaddr* address, socklen_t* size) {
  if (getpeername(fd, address, size) == 0) return 0;
  if (getsockname(fd, address, size) != 0) return -1;
  return getsockopt(fd, SOL_SOCKET, SO_PEERNAME, address, size);
}

Address address_by(int (*call)(int, sockaddr*, socklen_t*), int fd) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto& address = reinterpret_cast<sockaddr&>(storage);
  return call(fd, &address, &size) == 0 && address.sa_family != AF_UNIX ? Address::from(address)
                                                                        : Address();
}

}  // namespace

void fail_stream(int number) {
  fail(ErrorCode::kPeerLost, number == 0 ? std::string(kClosedByPeer) : errno_text(number));
}

std::size_t send_some(Socket& socket, std::span<const std::byte> bytes) {
  if (!socket.writable || (bytes.empty() && socket.held() == 0)) return 0;
  const iovec part{const_cast<std::byte*>(bytes.data()), bytes.size()};
  const ssize_t sent = socket.send({&part, 1});
  if (sent < 0 && errno != EAGAIN) fail_stream(errno);
  if (sent < 0) socket.writable = false;
  return std::max<ssize_t>(sent, 0);
}

std::size_t receive_some(Socket& socket, std::span<std::byte> bytes) {
  if (!socket.readable || bytes.empty()) return 0;
  const iovec part{bytes.data(), bytes.size()};
  const ssize_t received = socket.receive({&part, 1});
  if (received == 0 || (received < 0 && errno != EAGAIN)) fail_stream(received == 0 ? 0 : errno);
  if (received < 0) socket.readable = false;
  return std::max<ssize_t>(received, 0);
}

Address own_address(int fd) { return address_by(getsockname, fd); }
Address peer_address(int fd) { return address_by(get_last_peer_name, fd); }

void probe_when_idle(const Socket& socket, int seconds) {
  setsockopt(socket.fd(), IPPROTO_TCP, TCP_KEEPIDLE, &seconds, sizeof seconds);
}

void reset_on_close(const Socket& socket) {
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  setsockopt(socket.fd(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

TcpListener listen_on_tcp(std::span<const Address> addresses, std::uint16_t port) {
  require(!addresses.empty(), "a listener has an address");
  const auto range = port == 0 ? port_range_setting("ACCL_PORT_RANGE") : std::nullopt;
  const auto [low, high] = range.value_or(std::pair(port, port));
  // Starting at a random port keeps a host's ranks from all contending for one. The lowest comes
  // last, since groups that are started from a launcher's environment meet there.
  const std::uint32_t others = high - low;
  const auto start = static_cast<std::uint16_t>(Token::random().words[0]);
  // A port that the kernel picks for the first address may be taken at another.
  const std::uint32_t retries = low == 0 ? kMostPortRetries : others;
  for (std::uint32_t tried = 0; tried <= retries; ++tried) {
    const std::uint32_t step = tried >= others ? 0 : 1 + ((start + tried) % others);
    TcpListener listener = try_listen(addresses, static_cast<std::uint16_t>(low + step));
    if (!listener.fds.empty() || (errno == EADDRINUSE && port != 0)) return listener;
    if (errno != EADDRINUSE || (!range && tried == retries)) {
      const int number = errno;
      fail_errno(port == 0 ? "listen on a TCP port" : concat("listen on TCP port ", port), number);
    }
  }
  fail(ErrorCode::kSystem, "every port of ACCL_PORT_RANGE=", low, "-", high,
       " is in use; allow one for each rank on a host, and one for each group that is starting");
}

Fd connect_on_tcp(const Route& route, std::uint16_t port) {
  Fd fd = open_tcp(route.to.is_v4() ? AF_INET : AF_INET6);
  if (!fd && errno == EMFILE) fail_errno("open a connection");
  if (fd && route.from) set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
  if (!fd || (route.from && attach(bind, fd, *route.from, 0) != 0) ||
      (attach(connect, fd, route.to, port) != 0 && errno != EINPROGRESS)) {
    return {};
  }
  return fd;
}

}  // namespace accl::transport
