#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "base/numbers.h"
#include "codec/lossless.h"

namespace accl::transport {

// Decides which pieces of one link's data are sent coded. The frame says so, and so the two ends
// need no agreement.
//
// Coding pays when the wire is behind. So a link may spend as much time on it as its data has been
// seen to wait for the wire. A slow wire keeps renewing that allowance, and a fast one gives none.
// In between, the link codes just the share of its pieces that keeps the wire full.
class Compressor {
 public:
  enum class Mode : std::uint8_t { kOff, kAuto, kOn };

  // The most that is coded as one piece.
  static constexpr std::size_t kMostBytes = 640 * kKiB;

  // What ACCL_LOSSLESS says.
  static Mode mode_from_settings();

  explicit Compressor(Mode mode) : mode_(mode) {}

  // Nothing if the piece should go as it is.
  std::optional<codec::Estimate> choose(std::span<const std::byte> piece, bool is_encrypted) const;
  // Whether on_lag() has any effect.
  bool heeds_lag() const { return mode_ == Mode::kAuto; }
  // Data that was sent this long ago, less a round trip, has still not arrived.
  void on_lag(Clock::duration lag);
  // Coding has held the link's thread up for that long.
  void on_coded(std::size_t saved_bytes, Clock::duration time);

  std::uint64_t saved_bytes() const { return saved_bytes_; }

 private:
  Mode mode_;
  Clock::duration allowance_{};
  std::uint64_t saved_bytes_ = 0;
};

}  // namespace accl::transport
