#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "base/mapping.h"
#include "base/numbers.h"

namespace accl::transport {

// A rank's staging memory, which its host's other ranks map too. It is the only memory that a
// transport registers or exposes. Pages that are never touched cost nothing.
class Arena {
 public:
  // A whole page, whatever the page size.
  static constexpr std::size_t kControlBytes = 64 * kKiB;
  static constexpr std::size_t kHeaderBytes = kControlBytes;
  static constexpr std::size_t kDeviceRingBytes = 32 * kMiB;
  static constexpr std::size_t kPoolBytes = 24 * kMiB;
  static constexpr std::size_t kBytes =
      kHeaderBytes + kControlBytes + kDeviceRingBytes + kPoolBytes;

  explicit Arena(const Fd& memory) : mapping_(memory, kBytes) {}

  std::span<std::byte> bytes() const { return mapping_.bytes(); }
  // The owner's side of its Doorbell.
  std::atomic<std::uint32_t>& asleep() const { return mapping_.at<std::atomic<std::uint32_t>>(0); }
  // A hash of the GPU that the owner last used, or zero.
  std::atomic<std::uint64_t>& gpu() const {
    return mapping_.at<std::atomic<std::uint64_t>>(kCacheBlock);
  }
  // What a GPU must reach: the flags that its streams wait on, then the slots of CUDA calls.
  std::span<std::byte> pinned() const {
    return bytes().subspan(kHeaderBytes, kControlBytes + kDeviceRingBytes);
  }
  std::span<std::byte> device_ring() const { return pinned().last(kDeviceRingBytes); }
  // Large slots, which host calls borrow.
  std::span<std::byte> pool() const { return bytes().last(kPoolBytes); }

 private:
  Mapping mapping_;
};

}  // namespace accl::transport
