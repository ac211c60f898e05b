#pragma once

#include <algorithm>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/contact.h"
#include "transport/gauge.h"
#include "transport/handshake.h"
#include "transport/tcp_connection.h"

namespace accl::transport {

class TcpTransport;

// Notes go in order over one connection, where no data delays them. Data is cut into pieces, and
// each goes to the data connection that would deliver it first. Either side opens what it needs
// when it first needs it, and reads whatever the other opens.
class TcpLink final : public Link {
 public:
  enum Purpose : std::uint8_t { kNotes, kData };

  TcpLink(TcpTransport& transport, std::uint64_t peer);
  ~TcpLink() override;

  // Takes a connection that the peer made.
  void adopt(Doorman::Guest guest);

  void post(const Frame& frame, std::span<const std::byte> payload) override;
  void write(std::uint64_t message, std::span<const std::byte> data) override;
  void withdraw(std::uint64_t message) override;
  void expect() override { wanted_ = needed_ = true; }
  bool progress(LinkListener& listener) override;
  Attention attention() const override;
  bool flushed() const override;
  bool delivered() const override;
  std::string obstacle() const override;
  void count(Traffic& traffic) const override {
    traffic.connections += std::min(stripes_.size(), wanted_stripes());
  }

 private:
  struct Stripe {
    TcpConnection* connection = nullptr;
    Gauge gauge;
  };
  struct Loss {
    std::string what;
    Clock::time_point time;
  };

  std::size_t wanted_stripes() const;
  bool dial_for_notes();
  void on_failed_dial();
  bool dial_for_data();
  bool deal();
  bool exchange(LinkListener& listener);
  void lose(std::string what);

  TcpTransport& transport_;
  std::uint64_t peer_;
  std::optional<Contact> contact_;
  bool wanted_ = false;
  bool needed_ = false;  // By a call, and not just for a control note.
  std::optional<Loss> loss_;

  std::list<TcpConnection> connections_;
  std::vector<const TcpConnection*> ended_;
  TcpConnection* notes_ = nullptr;
  TcpConnection* their_notes_ = nullptr;  // Serves for ours too, if we cannot call the peer.
  std::vector<std::byte> outbox_;         // Notes, until the next pass sends them together.
  std::optional<Dialer> note_dialer_;
  Clock::time_point dialed_;
  std::string tried_;  // How the last dial failed.
  Clock::duration in_vain_{};

  std::deque<TcpConnection::Piece> waiting_;
  std::vector<Stripe> stripes_;
  Stripe fallback_;  // The notes' connection, while there is no other.
  std::list<Dialer> data_dialers_;
  std::size_t data_dials_ = 0;
  std::uint64_t data_bytes_ = 0;
  Growth growth_;
  Clock::time_point last_deal_;
  bool was_backlogged_ = false;
};

}  // namespace accl::transport
