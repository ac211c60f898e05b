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
// Coding pays when the wire is behind and the CPU has time. So a link may spend as much time on it
// as it has had nothing to do while its data waited for the wire. A slow wire keeps renewing that
// allowance, and a busy rank gets none. In between, the link codes a share of its pieces.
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
  bool is_automatic() const { return mode_ == Mode::kAuto; }
  // After each pass over the link.
  void on_pass(Clock::time_point now, bool moved);
  // Whether data that has not arrived that long after a round trip is waiting for the wire, and
  // that would raise the allowance.
  bool heeds(Clock::duration lag) const;
  // Whether the link's data has been waiting for the wire since the last call.
  void on_look(bool has_waited);
  // Coding has held the link's thread up for that long.
  void on_coded(std::size_t saved_bytes, Clock::duration time);

  std::uint64_t saved_bytes() const { return saved_bytes_; }

 private:
  Mode mode_;
  Clock::duration allowance_{};
  Clock::duration idle_{};  // Since the last look.
  std::optional<Clock::time_point> idle_from_;
  std::uint64_t saved_bytes_ = 0;
};

}  // namespace accl::transport
