#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "transport/socket/handshake.h"

namespace accl::transport {

// Tries several routes to one listener, each a little after the one before, and keeps the first
// that is admitted. An address that is dead, or is someone else's, thus costs only that delay.
class Dialer {
 public:
  // After this much silence a fresh dial gets through sooner than one that the kernel has backed
  // off.
  static constexpr auto kTimeout = std::chrono::seconds(4);

  // `port` is for the routes that have none of their own.
  Dialer(Poller& poller, const std::vector<Route>& routes, std::uint16_t port,
         Credentials credentials);
  // Greets over a Unix socket that is already connected.
  Dialer(Poller& poller, Fd connected, const Hello& hello);

  // The connection, once it is admitted. Gives up if all routes have failed.
  std::unique_ptr<Socket> progress();
  // Throws what was tried: as kMismatch if it was turned away, and otherwise as kPeerLost.
  [[noreturn]] void give_up() const;
  // Whether a listener has said that it has another secret, or no OpenSSL. A stranger can say so
  // too, so that ends only its own route.
  bool was_turned_away() const;
  // Which of the routes it took.
  const Route& route() const { return attempts_[winner_].route; }
  // Whether the listener's host has accepted a connection, though its process may not have.
  bool reached() const;
  // Whether the likeliest route led to a host where the listener is not, or there is no route.
  bool refused() const;
  // Whether a listener has time and again hung up on the Hello without a word.
  bool was_ignored() const;
  // How long every route that has not failed has gone without reaching a host.
  Clock::duration silence() const;
  // As "198.18.0.2 port 5000: Connection refused; 198.19.0.2 port 5000: no answer".
  std::string report() const;

 private:
  struct Attempt {
    Route route;
    std::unique_ptr<CallerHandshake> handshake;
    int hang_ups = 0;
    bool refused = false;
    Clock::time_point started;
    std::string failure;

    bool awaits_spare() const { return route.spare && !handshake && !refused; }
  };

  void start(Attempt& attempt);
  void take_spare(Attempt& attempt);
  std::unique_ptr<Socket> progress(Attempt& attempt);

  Poller& poller_;
  std::unique_ptr<Credentials> credentials_;  // Null for a Unix socket.
  std::vector<Attempt> attempts_;
  std::size_t started_ = 0;
  std::size_t winner_ = 0;
  Clock::time_point next_start_;
};

}  // namespace accl::transport
