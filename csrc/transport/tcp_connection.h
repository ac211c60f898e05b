#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "transport/link.h"
#include "transport/poller.h"

namespace accl::transport {

// Frames over one TCP stream. Its methods throw kPeerLost when the stream ends or fails.
class TcpConnection {
 public:
  // Part of a granted message.
  struct Piece {
    std::uint64_t message = 0;
    std::uint64_t offset = 0;
    std::span<const std::byte> data;
  };

  explicit TcpConnection(std::unique_ptr<Socket> socket);

  // Queues bytes that hold whole frames.
  void queue(std::span<const std::byte> frames);
  // Only when idle().
  void start(const Piece& piece);
  // If a piece of this message is half sent, the rest goes from a copy.
  void withdraw(std::uint64_t message);
  // Whether the kernel has taken everything so far.
  bool idle() const { return pending_.empty() && piece_.data.empty(); }

  // Both return whether anything moved.
  bool send();
  bool receive(LinkListener& listener);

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

 private:
  std::size_t read(std::span<std::byte> first, std::span<std::byte> second);
  void parse(LinkListener& listener);
  void land(LinkListener& listener, std::size_t bytes, bool wanted);

  std::unique_ptr<Socket> socket_;

  // Sent in this order. Frames queued while a piece is under way wait behind it.
  std::vector<std::byte> pending_;
  std::size_t pending_sent_ = 0;
  Piece piece_;
  std::vector<std::byte> behind_;
  std::uint64_t written_ = 0;

  std::vector<std::byte> inbox_;
  std::size_t inbox_filled_ = 0;
  // The data frame that is arriving, with its offset and length cut down to what is left.
  Frame arriving_;
};

}  // namespace accl::transport
