#include "transport/socket/handshake.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/error.h"
#include "base/settings.h"
#include "base/wire.h"
#include "transport/socket/local_socket.h"

namespace accl::transport {
namespace {

constexpr std::byte kWelcome{0xac};
constexpr auto kRouteDelay = std::chrono::milliseconds(200);
// A real caller may be a rank that computes for a while before it gets to send its Hello.
constexpr auto kCallerTimeout = std::chrono::seconds(30);
constexpr std::size_t kMostSilentCallers = 128;
// A caller that is slow to greet can be taken for a stranger, so being dropped once proves nothing.
constexpr int kMostHangUps = 3;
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
  // Keeps a NAT from forgetting an idle connection, and ends one whose other end is no more.
  // Accepted connections inherit this.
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

}  // namespace

std::size_t send_some(Socket& socket, std::span<const std::byte> bytes) {
  if (!socket.writable || bytes.empty()) return 0;
  const ssize_t sent = send(socket.fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN) fail(ErrorCode::kPeerLost, errno_text(errno));
  if (sent < 0) socket.writable = false;
  return std::max<ssize_t>(sent, 0);
}

std::size_t receive_some(Socket& socket, std::span<std::byte> bytes) {
  if (!socket.readable || bytes.empty()) return 0;
  const ssize_t received = recv(socket.fd(), bytes.data(), bytes.size(), 0);
  if (received == 0) fail(ErrorCode::kPeerLost, kClosedByPeer);
  if (received < 0 && errno != EAGAIN) fail(ErrorCode::kPeerLost, errno_text(errno));
  if (received < 0) socket.readable = false;
  return std::max<ssize_t>(received, 0);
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

void Acceptor::guard(Fd listener) { listeners_.emplace_back(poller_, std::move(listener)); }

// Throws if the caller is to be dropped.
bool Acceptor::has_stayed(Caller& caller) {
  auto& [socket, hello] = caller.accepted;
  if (!caller.welcomed) {
    caller.received += receive_some(*socket, writable_bytes_of(hello).subspan(caller.received));
    if (caller.received < sizeof hello && Clock::now() - caller.arrived < kCallerTimeout) {
      return false;
    }
    caller.welcomed = caller.received == sizeof hello && admits_(hello) &&
                      send_some(*socket, {&kWelcome, 1}) == 1;
    if (!caller.welcomed) fail(ErrorCode::kPeerLost, "a stranger called");
  }
  std::byte echo{};
  return receive_some(*socket, {&echo, 1}) == 1;
}

bool Acceptor::drop_oldest_stranger() {
  const auto oldest = std::ranges::find(callers_, false, &Caller::welcomed);
  if (oldest == callers_.end()) return false;
  callers_.erase(oldest);
  return true;
}

Fd Acceptor::accept_from(const Socket& listener) {
  const std::size_t strangers = std::ranges::count(callers_, false, &Caller::welcomed);
  if (strangers > kMostSilentCallers) drop_oldest_stranger();
  for (;;) {
    try {
      return accept_next(listener.fd());
    } catch (const Error&) {
      if (!drop_oldest_stranger()) throw;  // They may hold the descriptors that we lack.
    }
  }
}

std::optional<Acceptor::Accepted> Acceptor::admit() {
  for (;;) {
    for (auto caller = callers_.begin(); caller != callers_.end();) {
      try {
        if (has_stayed(*caller)) {
          Accepted admitted = std::move(caller->accepted);
          callers_.erase(caller);
          return admitted;
        }
        ++caller;
      } catch (const Error&) {
        caller = callers_.erase(caller);
      }
    }
    // One at a time, so that each is heard before a flood of others can push it out.
    const auto ready = std::ranges::find_if(listeners_, &Socket::readable);
    if (ready == listeners_.end()) return {};
    if (Fd fd = accept_from(*ready)) {
      auto socket = std::make_unique<Socket>(poller_, std::move(fd));
      socket->readable = socket->writable = true;
      callers_.push_back({.accepted = {std::move(socket)}, .arrived = Clock::now()});
    } else {
      ready->readable = false;
    }
  }
}

Dialer::Dialer(Poller& poller, const std::vector<Route>& routes, std::uint16_t port,
               const Hello& hello)
    : poller_(poller), port_(port), hello_(hello) {
  for (const Route& route : routes) attempts_.push_back({route});
}

Dialer::Dialer(Poller& poller, Fd connected, const Hello& hello)
    : poller_(poller), hello_(hello), attempts_(1), started_(1) {
  attempts_.front().socket = std::make_unique<Socket>(poller, std::move(connected));
  attempts_.front().socket->writable = true;
}

void Dialer::start(Attempt& attempt) {
  const auto& [to, from] = attempt.route;
  Fd fd = open_tcp(to.is_v4() ? AF_INET : AF_INET6);
  if (!fd && errno == EMFILE) fail_errno("open a connection");
  if (fd && from) set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
  if (!fd || (from && attach(bind, fd, *from, 0) != 0) ||
      (attach(connect, fd, to, port_) != 0 && errno != EINPROGRESS)) {
    attempt.refused = errno == ECONNREFUSED;
    attempt.failure = errno_text(errno);
    return;
  }
  attempt.started = Clock::now();
  attempt.socket = std::make_unique<Socket>(poller_, std::move(fd));
}

bool Dialer::admitted(Attempt& attempt) {
  try {
    // A new connection's buffer is empty, so the Hello goes whole or not at all.
    attempt.greeted = attempt.greeted || send_some(*attempt.socket, bytes_of(hello_)) != 0;
    std::byte answer{};
    if (!attempt.greeted || receive_some(*attempt.socket, {&answer, 1}) == 0) return false;
    if (answer == kWelcome && send_some(*attempt.socket, {&answer, 1}) == 1) return true;
    attempt.failure = "another service answered";
    attempt.refused = true;
    attempt.socket.reset();
  } catch (const Error& error) {
    attempt.failure = error.what();
    attempt.socket.reset();
    const bool hung_up = std::exchange(attempt.greeted, false);
    if (hung_up && port_ != 0 && ++attempt.hang_ups < kMostHangUps) {
      start(attempt);
    } else {
      // A listener with another token reads the Hello and closes. A reset may be the network's.
      attempt.refused =
          attempt.failure == kClosedByPeer || attempt.failure == errno_text(ECONNREFUSED);
    }
  }
  return false;
}

std::unique_ptr<Socket> Dialer::progress() {
  for (;;) {
    bool waiting = false;
    for (winner_ = 0; winner_ < started_; ++winner_) {
      Attempt& attempt = attempts_[winner_];
      if (attempt.socket && admitted(attempt)) return std::move(attempt.socket);
      waiting |= attempt.socket != nullptr;
    }
    if (started_ == attempts_.size() && !waiting) fail(ErrorCode::kPeerLost, report());
    if (started_ == attempts_.size() || (waiting && Clock::now() < next_start_)) return nullptr;
    start(attempts_[started_++]);
    next_start_ = Clock::now() + kRouteDelay;
  }
}

bool Dialer::reached() const {
  return std::ranges::any_of(attempts_,
                             [](const Attempt& one) { return one.socket && one.greeted; });
}

bool Dialer::refused() const { return attempts_.empty() || attempts_.front().refused; }

Clock::duration Dialer::silence() const {
  if (started_ < attempts_.size() || reached()) return {};
  Clock::time_point latest;
  for (const Attempt& attempt : attempts_) {
    if (attempt.socket) latest = std::max(latest, attempt.started);
  }
  return Clock::now() - latest;
}

std::string Dialer::report() const {
  std::string text;
  for (const Attempt& attempt : attempts_) {
    text += concat(text.empty() ? "" : "; ",
                   port_ == 0 ? "a local socket" : concat(attempt.route.to.text(), " port ", port_),
                   ": ", attempt.failure.empty() ? "no answer" : attempt.failure);
  }
  return text.empty() ? "it has no address that this host can use" : text;
}

}  // namespace accl::transport
