#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "transport/core/link.h"
#include "transport/core/poller.h"
#include "transport/socket/address.h"

// How every stream connection starts: the caller sends a Hello, and the callee answers with one
// byte if the token is its own. Anyone else is dropped without a word. The caller may be trying
// several routes, so it sends that byte back on the one it keeps: the others' end is no bad news.
namespace accl::transport {

// Its layout never changes, so that any two versions can tell each other apart.
struct Hello {
  Token token;
  std::uint64_t sender = 0;
  std::uint32_t protocol = kProtocolVersion;
  std::uint32_t purpose = 0;  // The caller's and the callee's own business.
};

// What the next two throw when the other end has closed the stream in good order.
inline constexpr std::string_view kClosedByPeer = "Connection closed by peer";

// Sends what fits. Returns the bytes sent, and throws kPeerLost if the connection has ended.
std::size_t send_some(Socket& socket, std::span<const std::byte> bytes);
// The same for receiving.
std::size_t receive_some(Socket& socket, std::span<std::byte> bytes);

// Has closing the socket reset its connection, which no peer takes for the end of this process.
void reset_on_close(const Socket& socket);

struct TcpListener {
  std::vector<Fd> fds;
  std::uint16_t port = 0;
};

// Listens on one port at each of the addresses, which need not be up. Port 0 asks for a free one
// within ACCL_PORT_RANGE. Any other must be free, or else there are no descriptors.
TcpListener listen_on_tcp(std::span<const Address> addresses, std::uint16_t port);

// Admits callers to listening sockets. A caller that is silent or slow delays no other.
class Acceptor {
 public:
  struct Accepted {
    std::unique_ptr<Socket> socket;
    Hello hello;
  };

  using Judge = std::function<bool(const Hello&)>;

  // A caller that `admits` turns down is a stranger.
  Acceptor(Poller& poller, Judge admits) : poller_(poller), admits_(std::move(admits)) {}
  Acceptor(Poller& poller, const Token& token)
      : Acceptor(poller, [token](const Hello& hello) { return hello.token == token; }) {}

  void guard(Fd listener);
  // The next caller with the right token, if any is ready.
  std::optional<Accepted> admit();

 private:
  struct Caller {
    Accepted accepted;
    std::size_t received = 0;
    bool welcomed = false;
    Clock::time_point arrived;
  };

  bool has_stayed(Caller& caller);
  bool drop_oldest_stranger();
  Fd accept_from(const Socket& listener);

  Poller& poller_;
  Judge admits_;
  std::list<Socket> listeners_;
  std::list<Caller> callers_;
};

// Tries several routes to one listener, each a little after the one before, and keeps the first
// that is admitted. An address that is dead, or is someone else's, thus costs only that delay.
class Dialer {
 public:
  // After this much silence a fresh dial gets through sooner than one that the kernel has backed
  // off.
  static constexpr auto kTimeout = std::chrono::seconds(4);

  Dialer(Poller& poller, const std::vector<Route>& routes, std::uint16_t port, const Hello& hello);
  // Greets over a stream that is already connected.
  Dialer(Poller& poller, Fd connected, const Hello& hello);

  // The connection, once it is admitted. Throws kPeerLost, listing what was tried, if all failed.
  std::unique_ptr<Socket> progress();
  // Which of the routes it took.
  const Route& route() const { return attempts_[winner_].route; }
  // Whether the listener's host has accepted a connection, though its process may not have.
  bool reached() const;
  // Whether the likeliest route led to a host where the listener is not, or there is no route.
  bool refused() const;
  // How long every route that has not failed has gone without reaching a host.
  Clock::duration silence() const;
  // As "198.18.0.2 port 5000: Connection refused; 198.19.0.2 port 5000: no answer".
  std::string report() const;

 private:
  struct Attempt {
    Route route;
    std::unique_ptr<Socket> socket;
    bool greeted = false;
    int hang_ups = 0;
    bool refused = false;
    Clock::time_point started;
    std::string failure;
  };

  void start(Attempt& attempt);
  bool admitted(Attempt& attempt);

  Poller& poller_;
  std::uint16_t port_ = 0;
  Hello hello_;
  std::vector<Attempt> attempts_;
  std::size_t started_ = 0;
  std::size_t winner_ = 0;
  Clock::time_point next_start_;
};

}  // namespace accl::transport
