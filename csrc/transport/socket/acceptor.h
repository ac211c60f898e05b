#pragma once

#include <list>
#include <memory>
#include <optional>

#include "transport/socket/handshake.h"

namespace accl::transport {

// Admits callers to listening sockets. A caller that is silent or slow delays no other.
class Acceptor {
 public:
  Acceptor(Poller& poller, Admission admission)
      : poller_(poller), admission_(std::move(admission)) {}

  void guard(Fd listener);
  // Takes a TCP connection on which a call is arriving.
  void answer(std::unique_ptr<Socket> socket) { callers_.emplace_back(std::move(socket), false); }
  // The next caller that has proved its key, if any is ready.
  std::optional<Accepted> admit();

 private:
  struct Listener {
    Listener(Poller& poller, Fd fd);

    Socket socket;
    bool is_local = false;
  };
  struct Caller {
    Caller(std::unique_ptr<Socket> socket, bool is_local)
        : handshake(std::move(socket), is_local) {}

    CalleeHandshake handshake;
    Clock::time_point arrived = Clock::now();
  };
  using Callers = std::list<Caller>;

  Callers::iterator drop(Callers::iterator caller);
  bool drop_oldest_stranger();
  void drop_copies_of(const Caller& caller);
  Fd accept_from(const Socket& listener);

  Poller& poller_;
  Admission admission_;
  std::list<Listener> listeners_;
  Callers callers_;
};

}  // namespace accl::transport
