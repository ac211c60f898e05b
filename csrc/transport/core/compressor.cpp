#include "transport/core/compressor.h"

#include <algorithm>
#include <string>

#include "accl/info.h"

namespace accl::transport {
namespace {

constexpr double kMostRatio = 0.95;
// Less is within what a busy host takes to acknowledge.
constexpr auto kLeastLag = std::chrono::microseconds(200);
// What one hiccup of a fast wire can cost.
constexpr Clock::duration kMostAllowance = std::chrono::milliseconds(3);

}  // namespace

Compressor::Mode Compressor::mode_from_settings() {
  const std::string value = setting("ACCL_LOSSLESS");
  if (value == "auto") return Mode::kAuto;
  return value == "1" ? Mode::kOn : Mode::kOff;
}

std::optional<codec::Estimate> Compressor::choose(std::span<const std::byte> piece,
                                                  bool is_encrypted) const {
  if (mode_ == Mode::kOff || piece.size() > kMostBytes) return {};
  // Sizes hint at contents, and encryption does not hide them.
  if (mode_ == Mode::kAuto && (is_encrypted || allowance_ <= Clock::duration::zero())) return {};
  const codec::Estimate estimate = codec::estimate(piece);
  if (estimate.ratio > kMostRatio) return {};
  return estimate;
}

void Compressor::on_pass(Clock::time_point now, bool moved) {
  if (idle_from_) idle_ += now - *idle_from_;
  idle_from_ = moved ? std::nullopt : std::optional(now);
}

bool Compressor::heeds(Clock::duration lag) const {
  return is_automatic() && lag >= kLeastLag && idle_ != Clock::duration::zero() &&
         allowance_ < kMostAllowance;
}

void Compressor::on_look(bool has_waited) {
  if (has_waited) allowance_ = std::min(allowance_ + idle_, kMostAllowance);
  idle_ = {};
}

void Compressor::on_coded(std::size_t saved_bytes, Clock::duration time) {
  saved_bytes_ += saved_bytes;
  allowance_ -= time;
}

}  // namespace accl::transport
