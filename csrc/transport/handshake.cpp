#include "transport/handshake.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/error.h"
#include "base/settings.h"
#include "base/wire.h"
#include "transport/local_socket.h"

namespace accl::transport {
namespace {

constexpr std::byte kWelcome{0xac};
constexpr auto kRouteDelay = std::chrono::milliseconds(200);
// A real caller may be a rank that computes for a while before it gets to send its Hello.
constexpr auto kCallerPatience = std::chrono::seconds(30);
constexpr std::size_t kMostSilentCallers = 256;

Fd open_tcp(int family) {
  return Fd::try_open(
      [&] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

void set_option(const Fd& fd, int level, int name, int value) {
  setsockopt(fd.get(), level, name, &value, sizeof value);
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
  set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
  if (!address.is_v4()) set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (attach(bind, fd, address, port) != 0 || listen(fd.get(), SOMAXCONN) != 0) return {};
  return fd;
}

Address listening_address(const std::vector<Interface>& interfaces) {
  const auto is_loopback = [](const Interface& one) { return one.address.is_loopback(); };
  const auto is_v4 = [](const Interface& one) { return one.address.is_v4(); };
  if (std::ranges::all_of(interfaces, is_loopback)) return interfaces.front().address;
  if (!std::ranges::all_of(interfaces, is_v4)) return {};  // "::", which takes IPv4 too.
  const sockaddr_in any{.sin_family = AF_INET};
  return Address::from(reinterpret_cast<const sockaddr&>(any));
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
  if (received == 0) fail(ErrorCode::kPeerLost, "Connection closed by peer");
  if (received < 0 && errno != EAGAIN) fail(ErrorCode::kPeerLost, errno_text(errno));
  if (received < 0) socket.readable = false;
  return std::max<ssize_t>(received, 0);
}

TcpListener listen_on_tcp(const std::vector<Interface>& interfaces, std::uint16_t port) {
  const Address address = listening_address(interfaces);
  const auto range = port == 0 ? port_range_setting("ACCL_PORT_RANGE") : std::nullopt;
  const auto [low, high] = range.value_or(std::pair(port, port));
  // Starting at a random port keeps a host's ranks from all contending for the first.
  const std::uint64_t count = high - low + 1;
  const std::uint64_t start = Token::random().words[0] % count;
  for (std::uint64_t tried = 0; tried < count; ++tried) {
    Fd fd = try_listen(address, static_cast<std::uint16_t>(low + ((start + tried) % count)));
    if (!fd && errno == EADDRINUSE && range) continue;
    if (!fd) fail_errno(port == 0 ? "listen on a TCP port" : concat("listen on TCP port ", port));
    sockaddr_in6 bound{};  // The port lies at the same offset in both families.
    socklen_t size = sizeof bound;
    getsockname(fd.get(), reinterpret_cast<sockaddr*>(&bound), &size);
    return {std::move(fd), ntohs(bound.sin6_port)};
  }
  fail(ErrorCode::kSystem, "every port of ACCL_PORT_RANGE=", low, "-", high,
       " is in use; allow one for each rank on a host, and one for each group that is starting");
}

void Doorman::guard(Fd listener) { listeners_.emplace_back(poller_, std::move(listener)); }

std::optional<Doorman::Guest> Doorman::admit() {
  for (;;) {
    for (auto caller = callers_.begin(); caller != callers_.end();) {
      Guest& guest = caller->guest;
      bool done = false;
      bool welcome = false;
      try {
        caller->received +=
            receive_some(*guest.socket, writable_bytes_of(guest.hello).subspan(caller->received));
        done = caller->received == sizeof guest.hello;
        welcome =
            done && guest.hello.token == token_ && send_some(*guest.socket, {&kWelcome, 1}) == 1;
      } catch (const Error&) {
        done = true;
      }
      if (welcome) {
        Guest admitted = std::move(guest);
        callers_.erase(caller);
        return admitted;
      }
      done |=
          callers_.size() > kMostSilentCallers || Clock::now() - caller->arrived > kCallerPatience;
      caller = done ? callers_.erase(caller) : std::next(caller);
    }
    // One at a time, so that each is heard before a flood of others can push it out.
    const auto ready = std::ranges::find_if(listeners_, &Socket::readable);
    if (ready == listeners_.end()) return {};
    if (Fd fd = accept_next(ready->fd())) {
      auto socket = std::make_unique<Socket>(poller_, std::move(fd));
      socket->readable = socket->writable = true;
      callers_.push_back({.guest = {std::move(socket)}, .arrived = Clock::now()});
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
    attempt.failure = errno_text(errno);
    return;
  }
  attempt.socket = std::make_unique<Socket>(poller_, std::move(fd));
}

bool Dialer::admitted(Attempt& attempt) {
  try {
    // A new connection's buffer is empty, so the Hello goes whole or not at all.
    attempt.greeted = attempt.greeted || send_some(*attempt.socket, bytes_of(hello_)) != 0;
    std::byte answer{};
    if (!attempt.greeted || receive_some(*attempt.socket, {&answer, 1}) == 0) return false;
    if (answer == kWelcome) return true;
    attempt.failure = "another service answered";
  } catch (const Error& error) {
    attempt.failure = error.what();
  }
  attempt.socket.reset();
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
