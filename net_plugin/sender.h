#pragma once

#include <deque>
#include <vector>

#include "connection.h"

namespace accl::plugin {

// A small send is done when it has left this host, and a large one when it is acknowledged.
class Sender final : public Connection {
 public:
  // Whether the listener has answered. Any thread may ask.
  bool is_open() const { return open_.load(std::memory_order_acquire); }
  void on_opened(std::uint64_t far_number);

  bool awaits_flush() const { return !unflushed_.empty(); }
  void on_flushed();

  bool advance() override;
  void on_note(const Frame& frame, std::span<const std::byte> payload) override;
  std::size_t bulk_bytes() const override { return bulk_bytes_; }

 private:
  void release_buffers() override;
  void transmit(Request& next);
  void learn(std::uint64_t receives);
  std::uint64_t envelope_of(std::uint64_t sequence);

  std::atomic<bool> open_ = false;
  std::uint64_t sent_ = 0;
  std::vector<Request*> unflushed_;
  std::vector<std::uint64_t> unacknowledged_;
  std::size_t bulk_bytes_ = 0;

  std::uint64_t receives_ = 0;     // That are known to have been posted.
  std::deque<std::size_t> ahead_;  // The cost of each message that was sent beyond them.
  std::size_t ahead_bytes_ = 0;
  bool has_asked_ = false;
};

}  // namespace accl::plugin
