// A handshake between two ends in one thread, with someone in the middle. The fuzzer uses it too.

#pragma once

#include <sys/socket.h>

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "base/error.h"
#include "transport/socket/handshake.h"

namespace accl::test {

class Wiretap {
 public:
  enum Side : std::uint8_t { kCaller, kCallee };

  Wiretap(transport::Credentials credentials, const transport::Key& key)
      : credentials_(std::move(credentials)),
        admission_{[key](const transport::Claim& claim) {
          return claim.is_for(key.token) ? std::optional(key) : std::nullopt;
        }},
        caller_(std::in_place, plug(kCaller), credentials_),
        callee_(std::in_place, plug(kCallee), false) {}
  // The sockets must go before their poller.
  ~Wiretap() { sockets = {}; }

  // May change each byte that a side sends, given its place in the stream.
  std::function<void(Side from, std::size_t place, char& byte)> alter;
  // A side that is cut off is heard, but what it says is not passed on.
  std::array<bool, 2> is_cut_off{};
  std::array<std::string, 2> heard;  // From each side, as it was sent.

  std::array<std::unique_ptr<transport::Socket>, 2> sockets;  // Once that side is satisfied.
  std::array<std::string, 2> errors;
  transport::Accepted accepted;

  void tell(Side to, std::string_view bytes) { waiting_[to] += bytes; }
  void hang_up_on(Side side) { shutdown(taps_[side].get(), SHUT_WR); }

  // Passes on what has been sent, and returns whether there was any.
  bool relay() {
    bool moved = false;
    for (const Side from : {kCaller, kCallee}) {
      const Side to = from == kCaller ? kCallee : kCaller;
      std::string bytes(16 * kKiB, 0);
      bytes.resize(std::max<ssize_t>(recv(taps_[from].get(), bytes.data(), bytes.size(), 0), 0));
      const std::size_t start = heard[from].size();
      heard[from] += bytes;
      for (std::size_t at = 0; alter && at < bytes.size(); ++at) alter(from, start + at, bytes[at]);
      if (!is_cut_off[from]) tell(to, bytes);
      const ssize_t sent =
          send(taps_[to].get(), waiting_[to].data(), waiting_[to].size(), MSG_NOSIGNAL);
      waiting_[to].erase(0, std::max<ssize_t>(sent, 0));
      moved |= !bytes.empty() || sent > 0;
    }
    poller_.poll({});
    return moved;
  }

  // Until neither side has more to say.
  void run() {
    relay();
    do {
      attempt(kCaller, caller_, [&] { return caller_->progress(); });
      attempt(kCallee, callee_, [&] {
        if (auto one = callee_->progress(admission_)) accepted = std::move(*one);
        return std::move(accepted.socket);
      });
    } while (relay());
  }

 private:
  std::unique_ptr<transport::Socket> plug(Side side) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      fail_errno("make a pair of sockets");
    }
    taps_[side] = Fd::try_open([&] { return ends[0]; });
    return std::make_unique<transport::Socket>(poller_, Fd::try_open([&] { return ends[1]; }));
  }

  void attempt(Side side, auto& handshake, const auto& step) {
    if (!handshake) return;
    try {
      sockets[side] = step();
    } catch (const Error& error) {
      errors[side] = error.what();
    }
    if (sockets[side] || !errors[side].empty()) handshake.reset();
  }

  transport::Poller poller_;
  std::array<Fd, 2> taps_;
  std::array<std::string, 2> waiting_;
  transport::Credentials credentials_;
  transport::Admission admission_;
  std::optional<transport::CallerHandshake> caller_;
  std::optional<transport::CalleeHandshake> callee_;
};

}  // namespace accl::test
