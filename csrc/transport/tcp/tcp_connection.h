#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/core/link.h"
#include "transport/core/poller.h"
#include "transport/socket/address.h"
#include "transport/tcp/tcp_wire.h"

namespace accl::transport {

// Frames over one TCP stream. It outlives its socket, to tell which data must be sent again.
class TcpConnection {
 public:
  // Part of a granted message.
  struct Piece {
    std::uint64_t message = 0;
    std::uint64_t offset = 0;
    std::span<const std::byte> data;
  };
  // Takes every frame but kData.
  class Reader {
   public:
    virtual ~Reader() = default;
    virtual void on_frame(TcpConnection& from, const Frame& frame,
                          std::span<const std::byte> payload) = 0;
  };

  TcpConnection(std::unique_ptr<Socket> socket, TcpPurpose purpose, bool is_ours);

  const TcpPurpose& purpose() const { return purpose_; }
  bool is_ours() const { return is_ours_; }  // This end opened it.
  const std::optional<Address>& far_address() const { return far_address_; }

  // Queues bytes that hold whole frames.
  void queue(std::span<const std::byte> frames);
  // Only when idle().
  void start(const Piece& piece);
  // If a piece of this message is half sent, the rest goes from a copy.
  void withdraw(std::uint64_t message);
  // Whether the kernel has taken everything so far.
  bool idle() const {
    return pending_.empty() && piece_.data.empty() && (!socket_ || socket_->held() == 0);
  }

  // Both return whether anything moved. Only a frame that breaks the protocol throws.
  bool send();
  bool receive(Reader& reader, LinkListener& listener);

  // Whether the stream has failed, and all that came before has been read.
  bool is_over() const { return is_over_; }
  const std::string& failure() const { return failure_; }
  // Whether it ended in good order. Links reset what they end, so the peer's process has gone.
  bool was_closed() const { return was_closed_; }
  // Asks the kernel whether what it sends goes unanswered. A frozen peer's host still answers.
  bool is_stalled();
  // Resets the stream. After this, only withdraw() and the next three may be called.
  void close();
  bool is_open() const { return socket_ != nullptr; }
  // The bytes of the stream that have been acted on.
  std::uint64_t taken() const { return taken_; }
  // What is missing of the messages not withdrawn, if the other end has taken that many bytes.
  std::vector<Piece> pieces_after(std::uint64_t taken) const;

  // Bytes that the kernel holds: until they are acknowledged, and until they are first sent.
  std::size_t unacknowledged() const;
  std::size_t unsent() const;
  std::uint64_t written() const { return written_; }
  // Bytes that the kernel has yet to take.
  std::size_t held() const {
    return pending_.size() - pending_sent_ + piece_.data.size() + behind_.size();
  }
  // The least round trip that the kernel has seen, in seconds.
  double round_trip() const;
  // Each does nothing for 0, or for more than the kernel allows.
  void fix_send_buffer(std::size_t bytes);
  void fix_receive_buffer(std::size_t bytes);

  std::uint64_t next_note = 0;  // The position of the next to arrive.
  bool is_retired = false;

 private:
  struct Dispatch {
    Piece piece;
    std::uint64_t at = 0;  // Where in the stream its data starts.
  };

  void on_failure(int error);
  std::size_t read(std::span<std::byte> first, std::span<std::byte> second);
  void parse(Reader& reader, LinkListener& listener);
  void land(LinkListener& listener, std::size_t bytes, bool wanted);

  std::unique_ptr<Socket> socket_;
  TcpPurpose purpose_;
  bool is_ours_;
  std::optional<Address> far_address_;
  std::string failure_;
  bool is_over_ = false;
  bool was_closed_ = false;

  // Sent in this order. Frames queued while a piece is under way wait behind it.
  std::vector<std::byte> pending_;
  std::size_t pending_sent_ = 0;
  Piece piece_;
  std::vector<std::byte> behind_;
  std::uint64_t written_ = 0;
  std::uint64_t known_to_be_through_ = 0;
  std::vector<Dispatch> dispatches_;

  std::vector<std::byte> inbox_;
  std::size_t inbox_filled_ = 0;
  std::uint64_t taken_ = 0;
  // The data frame that is arriving, with its offset and length cut down to what is left.
  Frame arriving_;
};

}  // namespace accl::transport
