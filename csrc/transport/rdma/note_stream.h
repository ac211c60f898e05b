#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "transport/core/link.h"
#include "transport/rdma/connection.h"

namespace accl::transport::rdma {

// Frames in order over one connection, as a stream of bytes that is cut into packets. A packet is
// sent only on credit for a cell that the receiver has posted, so none ever finds it without one.
class NoteStream {
 public:
  using Reader = std::function<void(const Frame&, std::span<const std::byte>)>;

  explicit NoteStream(std::unique_ptr<Connection> connection)
      : connection_(std::move(connection)) {}

  Connection& connection() const { return *connection_; }

  void post(Frame frame, std::span<const std::byte> payload);
  // Both return whether anything moved. Reading throws for bytes that break the protocol.
  bool send();
  bool receive(const Reader& reader);

  // Whether either end has more to send, and so waits for the other.
  bool is_busy() const { return !outbox_.empty() || peer_has_more_; }
  // As Link's methods of these names.
  bool flushed() const { return outbox_.empty() && connection_->pair().completed(last_ticket_); }
  bool delivered() const { return flushed() && repaid_ >= to_confirm_; }

 private:
  struct Header {
    std::uint16_t credits = 0;
    std::uint8_t has_more = 0;
    std::uint8_t wants_answer = 0;
  };

  std::uint64_t credits() const { return QueuePair::kCells - (sent_ - repaid_); }
  void send_packet(std::size_t bytes);

  std::unique_ptr<Connection> connection_;
  std::vector<std::byte> outbox_;
  std::size_t outbox_sent_ = 0;
  QueuePair::Ticket last_ticket_ = 0;
  // In packets.
  std::uint64_t sent_ = 0;
  std::uint64_t repaid_ = 0;
  std::uint64_t to_confirm_ = 0;
  bool wants_answer_ = false;

  std::vector<std::byte> inbox_;  // The start of a frame whose end has yet to come.
  std::uint16_t owed_ = 0;
  bool owes_answer_ = false;
  bool peer_has_more_ = false;
};

}  // namespace accl::transport::rdma
