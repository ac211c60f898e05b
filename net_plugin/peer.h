#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "receiver.h"
#include "sender.h"

namespace accl::plugin {

// The link to another worker, and the connections that run over it in either direction.
class Peer final : public transport::LinkListener {
 public:
  // Gives a new connection to the listener with this number. Null if there is none.
  using Admit = std::function<Receiver*(std::uint64_t listener, std::uint64_t far_number)>;

  Peer(std::unique_ptr<transport::Link> link, std::string own_name, Admit admit);

  transport::Link& link() const { return *link_; }

  void open(Sender& sender, std::uint64_t listener);
  // Ends the connection, and tells its other end.
  void close(Connection& connection);
  // Ends every connection. `what` follows the peer's name.
  void lose(ErrorCode code, std::string_view what);

  // Both throw once the peer is lost.
  bool progress();
  void tick(Clock::duration elapsed, Clock::duration timeout);

  std::size_t bulk_bytes() const;

  void on_note(const Frame& frame, std::span<const std::byte> payload) override;
  std::byte* landing(std::uint64_t message, std::uint64_t offset, std::size_t bytes) override;
  void landed(std::uint64_t message, std::size_t bytes) override;

 private:
  template <typename Kind = Connection>
  Kind* find(std::uint64_t number) const;
  void add(Connection& connection);
  void remove(Connection& connection, const Error& cause);
  void send_control(ControlKind kind, Frame frame = {});
  void on_control(const Frame& frame, std::span<const std::byte> payload);
  void on_closed(Connection& connection);

  std::unique_ptr<transport::Link> link_;
  std::string own_name_;
  std::string name_ = "a peer";
  Admit admit_;
  std::map<std::uint64_t, Connection*> connections_;
  std::vector<Sender*> senders_;
  std::uint64_t last_number_ = 0;
  Clock::duration silence_{};
  bool has_pinged_ = false;
};

}  // namespace accl::plugin
