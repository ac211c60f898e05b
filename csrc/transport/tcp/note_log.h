#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/error.h"
#include "base/wire.h"
#include "transport/core/link.h"

namespace accl::transport {

// The notes of one end of a link, from when they are posted until the peer has them.
class NoteLog {
 public:
  void add(Frame frame, std::span<const std::byte> payload) {
    frame.length = static_cast<std::uint32_t>(payload.size());
    for (const std::span<const std::byte> part : {bytes_of(frame), payload}) {
      bytes_.insert(bytes_.end(), part.begin(), part.end());
    }
  }

  // Positions: the peer has all before the first, and none has been posted after the second.
  std::uint64_t begin() const { return begin_; }
  std::uint64_t end() const { return begin_ + bytes_.size(); }

  bool has_news() const { return taken_ != end(); }
  // For a connection that has had the earlier ones, and for one that has had none.
  std::span<const std::byte> take_news() { return take_from(taken_); }
  std::span<const std::byte> take_all() { return take_from(begin_); }

  // Receipts may come by several connections, and so out of order.
  void on_receipt(std::uint64_t position) {
    if (position > taken_) fail(ErrorCode::kPeerLost, "it sent a receipt for what was never sent");
    if (position <= begin_) return;
    bytes_.erase(bytes_.begin(), bytes_.begin() + static_cast<std::ptrdiff_t>(position - begin_));
    begin_ = position;
  }

 private:
  std::span<const std::byte> take_from(std::uint64_t position) {
    taken_ = end();
    return std::span(bytes_).subspan(position - begin_);
  }

  std::vector<std::byte> bytes_;
  std::uint64_t begin_ = 0;
  std::uint64_t taken_ = 0;
};

}  // namespace accl::transport
