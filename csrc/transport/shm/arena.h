#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "base/mapping.h"
#include "base/numbers.h"

namespace accl::transport {

// A rank's staging memory for host calls, which its host's other ranks map too. Pages that are
// never touched cost nothing.
class Arena {
 public:
  // A whole page, whatever the page size.
  static constexpr std::size_t kHeaderBytes = 64 * kKiB;
  static constexpr std::size_t kPoolBytes = 24 * kMiB;
  static constexpr std::size_t kBytes = kHeaderBytes + kPoolBytes;

  explicit Arena(const Fd& memory) : mapping_(memory, kBytes) {}

  std::span<std::byte> bytes() const { return mapping_.bytes(); }
  // The owner's side of its Doorbell.
  std::atomic<std::uint32_t>& asleep() const { return mapping_.at<std::atomic<std::uint32_t>>(0); }
  // Large slots, which host calls borrow.
  std::span<std::byte> pool() const { return bytes().last(kPoolBytes); }

 private:
  Mapping mapping_;
};

}  // namespace accl::transport
