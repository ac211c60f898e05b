#pragma once

#include <map>
#include <memory>

#include "connection.h"

namespace accl::plugin {

// A message lands in its receive's buffer, or in a copy if it comes first. Receives finish in
// order.
class Receiver final : public Connection {
 public:
  explicit Receiver(std::uint64_t far_number) { far_number_ = far_number; }

  // As LinkListener's.
  std::byte* landing(const Envelope& envelope, std::uint64_t offset, std::size_t bytes);
  void landed(const Envelope& envelope, std::size_t bytes);

  bool advance() override;
  void on_note(const Frame& frame, std::span<const std::byte> payload) override;
  std::size_t bulk_bytes() const override { return bulk_bytes_; }

 private:
  struct Arrival {
    std::size_t bytes = 0;
    std::size_t missing = 0;
    std::byte* place = nullptr;
    std::unique_ptr<std::byte[]> copy;
  };

  void release_buffers() override;
  std::uint64_t sequence_of(const Envelope& envelope) const;
  // Null if the message is too large for its receive.
  Arrival* expect(std::uint64_t sequence, std::size_t bytes);
  bool fits(std::uint64_t sequence, std::size_t bytes);

  std::uint64_t delivered_ = 0;
  std::map<std::uint64_t, Arrival> arrivals_;
  std::size_t copied_bytes_ = 0;
  std::size_t bulk_bytes_ = 0;
  std::optional<std::uint64_t> asked_;  // The sender waits to hear of more receives than this.
};

}  // namespace accl::plugin
