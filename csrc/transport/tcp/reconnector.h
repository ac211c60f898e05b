#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "transport/socket/contact.h"
#include "transport/socket/dialer.h"
#include "transport/tcp/tcp_connection.h"

namespace accl::transport {

class TcpTransport;

// Calls a peer for as long as its link has no connection for notes, and tells a peer that has died
// from a network that is down.
class Reconnector {
 public:
  Reconnector(TcpTransport& transport, PeerId peer) : transport_(transport), peer_(peer) {}

  // Where the peer listens. Null if that is not known.
  const Contact* contact();
  void learn(Contact contact);
  // For any dial on this link.
  TcpPurpose next_purpose(bool is_for_data);

  // For any connection of the link.
  void on_connected();
  void on_greeted() { pause_ = {}; }
  void on_closed() { closed_at_ = Clock::now(); }
  // The notes have got a connection, or have lost one.
  void on_up(const TcpConnection& connection);
  void on_down(const std::string& why);
  bool was_ever_up() const { return was_ever_up_; }

  // The connection, once it is made. `needed` says whether a call waits for it.
  std::unique_ptr<Socket> progress(bool needed);
  const TcpPurpose& purpose() const { return purpose_; }
  // Whether calling has been tried in vain, or is not possible.
  bool has_failed() const { return !outage_.tried.empty(); }
  // Why there is no more hope. Otherwise empty.
  std::string loss() const;
  // As Link::obstacle.
  std::string obstacle() const;

 private:
  // Its times leave out any for which this process was stopped.
  struct Outage {
    std::string cause;
    std::string tried;  // How the last dial failed.
    Clock::time_point last_look = Clock::now();
    Clock::duration lasted{};
    Clock::duration in_vain{};  // While a call waited, and no host answered.
    Clock::duration dialed{};   // When the last dial began.
    std::optional<Clock::duration> refused_since;
    bool was_last_refused = false;
    int unanswered_dials = 0;
  };

  void dial();
  bool is_in_vain() const;
  void on_failed_dial(std::string tried);

  TcpTransport& transport_;
  PeerId peer_;
  std::optional<Contact> contact_;
  std::optional<Address> last_address_;  // Of the peer, on a connection that worked.
  bool was_ever_up_ = false;
  std::optional<Clock::time_point> closed_at_;

  Outage outage_;
  std::optional<Dialer> dialer_;
  TcpPurpose purpose_;
  bool dials_last_address_ = false;
  std::uint32_t serial_ = 0;
  Clock::time_point dialed_at_;
  Clock::duration pause_{};  // From the start of one dial to that of the next.
};

}  // namespace accl::transport
