#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/tcp/note_log.h"
#include "transport/tcp/reconnector.h"
#include "transport/tcp/stripes.h"
#include "transport/tcp/tcp_connection.h"

namespace accl::transport {

// Notes go in order over one connection, where no data delays them, and data over others. Either
// side opens what it needs when it first needs it, and reads whatever the other opens. A connection
// that breaks or stalls is replaced, as tcp_wire.h describes.
class TcpLink final : public Link, private TcpConnection::Reader {
 public:
  TcpLink(TcpTransport& transport, PeerId peer);
  ~TcpLink() override;

  // Takes a connection that the peer made.
  void adopt(std::unique_ptr<Socket> socket, TcpPurpose purpose);

  void post(const Frame& frame, std::span<const std::byte> payload) override;
  void write(std::uint64_t message, std::span<const std::byte> data) override {
    stripes_.write(message, data);
  }
  void withdraw(std::uint64_t message) override;
  void await_writers(std::uint64_t message) override;
  void expect() override { wanted_ = needed_ = true; }
  bool progress(LinkListener& listener) override;
  Attention attention() const override;
  bool flushed() const override;
  bool is_broken() const override { return loss_ || notes_ == nullptr || notes_->is_over(); }
  bool delivered() const override;
  std::string obstacle() const override { return notes_ != nullptr ? "" : reconnector_.obstacle(); }
  void count(Traffic& traffic) const override;

 private:
  struct Loss {
    std::string what;
    Clock::time_point time;
  };

  // In tcp_link.cpp.
  bool flush_notes();
  // Returns what `action` does. If it throws, the peer has broken the protocol, and is lost.
  template <typename Action>
  bool guard(TcpConnection& connection, const Action& action);
  bool take_back_lent(LinkListener& listener);
  bool move_bulk(LinkListener& listener);
  bool exchange(LinkListener& listener);
  bool is_excused() const;
  void lose(std::string what);

  // In tcp_reconnect.cpp.
  TcpConnection& keep(std::unique_ptr<Socket> socket, TcpPurpose purpose, bool is_ours);
  void carry_notes_on(TcpConnection& connection);
  bool connect();
  void send_receipt(TcpConnection& connection, bool asks);
  void on_frame(TcpConnection& from, const Frame& frame,
                std::span<const std::byte> payload) override;
  void on_note(TcpConnection& from, const Frame& frame, std::span<const std::byte> payload);
  void on_greeting(TcpConnection& from, const Frame& frame, std::span<const std::byte> payload);
  void end(TcpConnection& connection, const std::string& why);
  void settle(const Frame& ending);
  void end_stalled();

  TcpTransport& transport_;
  PeerId peer_;
  // An end that has given up its link may make another, which knows nothing of the first's notes.
  std::uint64_t incarnation_ = Token::random().words[0] | 1U;
  std::uint64_t their_incarnation_ = 0;
  bool wanted_ = false;
  bool needed_ = false;  // By a call, and not just for a control note.
  std::optional<Loss> loss_;
  LinkListener* listener_ = nullptr;  // During progress().

  // One that has ended stays until the peer has said how much of it arrived.
  std::list<TcpConnection> connections_;
  bool has_lent_ = false;
  std::vector<Frame> endings_;      // The peer's, until the pass that read them is over.
  std::uint64_t least_serial_ = 0;  // The peer has given up its earlier calls.
  std::uint64_t reconnects_ = 0;
  Clock::time_point next_check_;
  Reconnector reconnector_;
  Stripes stripes_;

  TcpConnection* notes_ = nullptr;
  NoteLog log_;
  Clock::time_point stuck_since_;  // Of the latest note, while there is no connection for it.
  // Positions in the peer's notes.
  std::uint64_t received_ = 0;
  std::uint64_t receipted_ = 0;
  // A receipt is asked for only when delivered() wants one.
  mutable std::uint64_t awaited_ = 0;
  mutable Clock::time_point awaited_since_;
  std::uint64_t asked_ = 0;
};

}  // namespace accl::transport
