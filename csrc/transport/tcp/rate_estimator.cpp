#include "transport/tcp/rate_estimator.h"

#include <algorithm>

namespace accl::transport {
namespace {

constexpr auto kSampleTime = std::chrono::milliseconds(4);
// How long a connection must be able to go without our attention, as when we are descheduled.
constexpr double kUnattendedSeconds = 6e-3;
constexpr double kPieceSeconds = 1.5e-3;
constexpr std::size_t kLeastPiece = 32 * kKiB;
constexpr std::size_t kMostPiece = 512 * kKiB;
// A receiver may hold back its acknowledgement of this much, so it is no sign of a slow path.
constexpr std::size_t kDelayedBytes = 20 * kKiB;
constexpr double kLeastRate = 1e5;

}  // namespace

void RateEstimator::observe(Clock::time_point now, std::uint64_t written, std::size_t backlog) {
  was_full_ |= full();
  backlog_ = backlog;
  ran_dry_ |= backlog <= kDelayedBytes;
  // On a long path acknowledgements come in bursts, a round trip apart.
  if (now - since_ < std::max<Clock::duration>(kSampleTime, round_trip())) return;
  const std::uint64_t acknowledged = written - std::min<std::uint64_t>(written, backlog);
  const double seen = static_cast<double>(acknowledged - std::min(acknowledged, acknowledged_)) /
                      to_seconds(now - since_);
  // A connection that ran dry could have carried more, so that sample can only raise the estimate.
  // Rises are gradual, because a rate limiter lets a short burst through at any speed.
  if (seen > rate_) {
    rate_ = std::min(seen, rate_ * 1.5);
  } else if (!ran_dry_) {
    rate_ = std::max(kLeastRate, (0.7 * rate_) + (0.3 * seen));
  } else if (was_full_) {
    rate_ *= 1.05;
  }
  since_ = now;
  acknowledged_ = acknowledged;
  ran_dry_ = backlog <= kDelayedBytes;
  was_full_ = false;
}

Clock::duration RateEstimator::round_trip() const {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(round_trip_));
}

std::uint64_t RateEstimator::arrived_of(std::uint64_t written) const {
  return written - std::min<std::uint64_t>(written, backlog_ - std::min(backlog_, kDelayedBytes));
}

std::size_t RateEstimator::piece_bytes() const {
  return std::clamp(round_down(static_cast<std::size_t>(rate_ * kPieceSeconds), 4 * kKiB),
                    kLeastPiece, kMostPiece);
}

bool RateEstimator::full() const {
  return backlog_ > kDelayedBytes &&
         static_cast<double>(backlog_) >= rate_ * ((2 * round_trip_) + kUnattendedSeconds);
}

void Growth::observe(Clock::duration span, std::size_t bytes) {
  constexpr auto kTrialTime = std::chrono::milliseconds(60);
  constexpr double kLeastGain = 1.15;
  span_ += span;
  bytes_ += bytes;
  if (settled_ || span_ < kTrialTime) return;
  const double rate = static_cast<double>(bytes_) / to_seconds(span_);
  settled_ = rate < best_rate_ * kLeastGain || wanted_ == kMost;
  if (!settled_) wanted_ *= 2;
  best_rate_ = rate;
  span_ = {};
  bytes_ = 0;
}

}  // namespace accl::transport
