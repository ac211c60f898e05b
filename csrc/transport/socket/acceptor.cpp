#include "transport/socket/acceptor.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/wire.h"
#include "transport/socket/local_socket.h"

namespace accl::transport {
namespace {

// A real caller may be a rank that computes for a while before it gets to take its next step.
constexpr auto kCallerTimeout = std::chrono::seconds(30);
constexpr std::ptrdiff_t kMostSilentCallers = 128;
// A real call has one Hello for all its routes.
constexpr std::ptrdiff_t kMostCopies = 16;

}  // namespace

Acceptor::Listener::Listener(Poller& poller, Fd fd) : socket(poller, std::move(fd)) {
  int family = 0;
  socklen_t size = sizeof family;
  getsockopt(socket.fd(), SOL_SOCKET, SO_DOMAIN, &family, &size);
  is_local = family == AF_UNIX;
}

void Acceptor::guard(Fd listener) { listeners_.emplace_back(poller_, std::move(listener)); }

// One that was welcomed may take the connection for made, and its close for this process's end.
Acceptor::Callers::iterator Acceptor::drop(Callers::iterator caller) {
  if (caller->handshake.is_welcomed()) reset_on_close(caller->handshake.socket());
  return callers_.erase(caller);
}

bool Acceptor::drop_oldest_stranger() {
  const auto oldest = std::ranges::find(
      callers_, false, [](const Caller& one) { return one.handshake.is_welcomed(); });
  if (oldest == callers_.end()) return false;
  drop(oldest);
  return true;
}

// Whoever has recorded a call can get as far as a welcome, any number of times.
void Acceptor::drop_copies_of(const Caller& caller) {
  const auto is_copy = [&](const Caller& other) {
    return other.handshake.is_welcomed() && &other != &caller &&
           std::ranges::equal(bytes_of(other.handshake.hello()),
                              bytes_of(caller.handshake.hello()));
  };
  if (std::ranges::count_if(callers_, is_copy) >= kMostCopies) {
    drop(std::ranges::find_if(callers_, is_copy));
  }
}

Fd Acceptor::accept_from(const Socket& listener) {
  const auto is_stranger = [](const Caller& one) { return !one.handshake.is_welcomed(); };
  if (std::ranges::count_if(callers_, is_stranger) > kMostSilentCallers) drop_oldest_stranger();
  for (;;) {
    try {
      return accept_next(listener.fd());
    } catch (const Error&) {
      if (!drop_oldest_stranger()) throw;  // They may hold the descriptors that we lack.
    }
  }
}

std::optional<Accepted> Acceptor::admit() {
  for (;;) {
    const Clock::time_point now = callers_.empty() ? Clock::time_point() : Clock::now();
    for (auto caller = callers_.begin(); caller != callers_.end();) {
      try {
        const bool was_welcomed = caller->handshake.is_welcomed();
        if (std::optional<Accepted> accepted = caller->handshake.progress(admission_)) {
          callers_.erase(caller);
          return accepted;
        }
        if (!was_welcomed && caller->handshake.is_welcomed()) {
          caller->arrived = now;
          drop_copies_of(*caller);
        }
        caller = now - caller->arrived < kCallerTimeout ? std::next(caller) : drop(caller);
      } catch (const Error&) {
        caller = drop(caller);
      }
    }
    // One at a time, so that each is heard before a flood of others can push it out.
    const auto ready =
        std::ranges::find_if(listeners_, [](const Listener& one) { return one.socket.readable; });
    if (ready == listeners_.end()) return {};
    if (Fd fd = accept_from(ready->socket)) {
      callers_.emplace_back(std::make_unique<Socket>(poller_, std::move(fd)), ready->is_local);
    } else {
      ready->socket.readable = false;
    }
  }
}

}  // namespace accl::transport
