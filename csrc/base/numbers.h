#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace accl {

using Clock = std::chrono::steady_clock;

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
// Two lines, because CPUs prefetch the neighbour: words that different cores write stay this far
// apart.
inline constexpr std::size_t kCacheBlock = 128;

constexpr std::size_t divide_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit;
}
constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return divide_up(value, unit) * unit;
}
constexpr std::size_t round_down(std::size_t value, std::size_t unit) {
  return value / unit * unit;
}

inline double to_seconds(Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

// A hash of the values in order, the same on every machine. Not cryptographic.
template <typename... Values>
constexpr std::uint64_t hash_of(Values... values) {
  constexpr std::uint64_t kOdd = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio.
  std::uint64_t state = kOdd;
  const auto absorb = [&](std::uint64_t value) {
    state = (state ^ value) * kOdd;
    state = (state ^ (state >> 32)) * kOdd;
    state ^= state >> 29;
  };
  (absorb(static_cast<std::uint64_t>(values)), ...);
  return state;
}

constexpr std::uint64_t hash_text(std::string_view text, std::uint64_t seed = 0) {
  for (const char letter : text) seed = hash_of(seed, static_cast<unsigned char>(letter));
  return seed;
}

}  // namespace accl
