#include "transport/socket/dialer.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/error.h"

namespace accl::transport {
namespace {

constexpr auto kRouteDelay = std::chrono::milliseconds(200);
// A caller that is slow to greet can be taken for a stranger, so being dropped once proves nothing.
constexpr int kMostHangUps = 3;

}  // namespace

Dialer::Dialer(Poller& poller, const std::vector<Route>& routes, std::uint16_t port,
               Credentials credentials)
    : poller_(poller), credentials_(std::make_unique<Credentials>(std::move(credentials))) {
  for (Route route : routes) {
    if (route.port == 0) route.port = port;
    attempts_.push_back({std::move(route)});
  }
}

Dialer::Dialer(Poller& poller, Fd connected, const Hello& hello)
    : poller_(poller), attempts_(1), started_(1) {
  auto socket = std::make_unique<Socket>(poller, std::move(connected));
  socket->writable = true;
  attempts_.front().handshake = std::make_unique<CallerHandshake>(std::move(socket), hello);
}

void Dialer::start(Attempt& attempt) {
  attempt.started = Clock::now();
  if (attempt.route.spare) return;
  if (Fd fd = connect_on_tcp(attempt.route, attempt.route.port)) {
    attempt.handshake = std::make_unique<CallerHandshake>(
        std::make_unique<Socket>(poller_, std::move(fd)), *credentials_);
  } else {
    attempt.refused = errno == ECONNREFUSED;
    attempt.failure = errno_text(errno);
  }
}

void Dialer::take_spare(Attempt& attempt) {
  Spare& spare = *attempt.route.spare;
  if (spare.socket) {
    spare.is_taken = true;
    attempt.handshake = std::make_unique<CallerHandshake>(std::move(spare.socket), *credentials_);
  } else if (spare.was_closed) {
    attempt.refused = true;
    attempt.failure = kClosedByPeer;
  }
}

std::unique_ptr<Socket> Dialer::progress(Attempt& attempt) {
  if (attempt.awaits_spare()) take_spare(attempt);
  if (!attempt.handshake) return nullptr;
  try {
    return attempt.handshake->progress();
  } catch (const Error& error) {
    attempt.failure = error.what();
    const bool hung_up = std::exchange(attempt.handshake, {})->has_greeted();
    if (error.code() != ErrorCode::kPeerLost) {
      attempt.refused = true;
    } else if (attempt.route.spare) {
      Spare& spare = *attempt.route.spare;
      if (!spare.socket) spare = {.was_closed = attempt.failure == kClosedByPeer};
    } else if (hung_up && credentials_ && ++attempt.hang_ups < kMostHangUps) {
      start(attempt);
    } else {
      // A reset may be the network's.
      attempt.refused =
          attempt.failure == kClosedByPeer || attempt.failure == errno_text(ECONNREFUSED);
    }
  }
  return nullptr;
}

std::unique_ptr<Socket> Dialer::progress() {
  for (;;) {
    bool is_calling = false;
    bool awaits_spare = false;
    for (winner_ = 0; winner_ < started_; ++winner_) {
      Attempt& attempt = attempts_[winner_];
      if (std::unique_ptr<Socket> socket = progress(attempt)) return socket;
      is_calling |= attempt.handshake != nullptr;
      awaits_spare |= attempt.awaits_spare();
    }
    const bool has_started_all = started_ == attempts_.size();
    if (has_started_all && !is_calling && !awaits_spare) give_up();
    if (has_started_all || (is_calling && Clock::now() < next_start_)) return nullptr;
    start(attempts_[started_++]);
    next_start_ = Clock::now() + kRouteDelay;
  }
}

void Dialer::give_up() const {
  fail(was_turned_away() ? ErrorCode::kMismatch : ErrorCode::kPeerLost, report());
}

bool Dialer::was_turned_away() const {
  return std::ranges::any_of(attempts_, [](const Attempt& one) {
    return one.failure == CallerHandshake::kOtherSecret ||
           one.failure == CallerHandshake::kNoOpenSsl;
  });
}

bool Dialer::reached() const {
  return std::ranges::any_of(attempts_, [](const Attempt& one) {
    return one.handshake ? one.handshake->has_greeted()
                         : one.awaits_spare() && one.route.spare->is_taken;
  });
}

// Of a peer behind NAT, a refusal at one of its addresses says nothing.
bool Dialer::refused() const {
  if (attempts_.empty()) return true;
  const auto spare = std::ranges::find_if(
      attempts_, [](const Attempt& one) { return one.route.spare != nullptr; });
  return (spare != attempts_.end() ? *spare : attempts_.front()).refused;
}

bool Dialer::was_ignored() const {
  return std::ranges::count(attempts_, kMostHangUps, &Attempt::hang_ups) != 0;
}

Clock::duration Dialer::silence() const {
  if (started_ < attempts_.size() || reached()) return {};
  Clock::time_point latest;
  for (const Attempt& attempt : attempts_) {
    if (attempt.handshake || attempt.awaits_spare()) latest = std::max(latest, attempt.started);
  }
  return Clock::now() - latest;
}

std::string Dialer::report() const {
  std::string text;
  for (const Attempt& attempt : attempts_) {
    const char* silent = attempt.route.spare
                             ? "none has come, and of two ranks behind NAT one needs ACCL_ADVERTISE"
                             : "no answer";
    text += concat(text.empty() ? "" : "; ", credentials_ ? attempt.route.text() : "a local socket",
                   ": ", attempt.failure.empty() ? silent : attempt.failure);
  }
  return text.empty() ? "it has no address that this host can use" : text;
}

}  // namespace accl::transport
