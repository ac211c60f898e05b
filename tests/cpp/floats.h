#pragma once

#include <bit>
#include <cstring>
#include <random>
#include <span>

namespace accl::test {

// Normally distributed values of 2 bytes, as bfloat16, or of 4 of which the last two are zero.
inline void fill_with_floats(std::span<std::byte> bytes, std::size_t width, std::uint32_t seed) {
  constexpr std::size_t kPeriod = std::size_t{4} * 4099;  // Drawing them all would be slow.
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, 0.02F);
  for (std::size_t at = 0; at < std::min(kPeriod, bytes.size()); at += width) {
    const std::uint32_t value =
        std::bit_cast<std::uint32_t>(normal(random)) >> 16 << (8 * (width - 2));
    std::memcpy(&bytes[at], &value, std::min(width, bytes.size() - at));
  }
  for (std::size_t at = kPeriod; at < bytes.size(); at += kPeriod) {
    std::memcpy(&bytes[at], bytes.data(), std::min(kPeriod, bytes.size() - at));
  }
}

}  // namespace accl::test
