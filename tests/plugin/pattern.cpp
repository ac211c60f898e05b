#include "pattern.h"

#include <algorithm>
#include <cstring>
#include <random>

namespace accl::plugin::test {
namespace {

// A pattern is a run of stretches of this, each from its own start.
std::span<const std::byte> stretch(std::uint64_t seed, std::size_t offset, std::size_t left) {
  constexpr std::size_t kStretch = 50021;
  static const Bytes kNoise = [] {
    Bytes noise(2 * kStretch);
    std::minstd_rand random(1);
    for (std::byte& byte : noise) byte = static_cast<std::byte>(random() >> 8);
    return noise;
  }();
  const std::size_t start = ((seed * 7919) + (offset / kStretch * 101)) % kStretch;
  return std::span(kNoise).subspan(start, std::min(left, kStretch));
}

}  // namespace

void fill(std::span<std::byte> data, std::uint64_t seed) {
  for (std::size_t done = 0; done < data.size();) {
    const std::span<const std::byte> part = stretch(seed, done, data.size() - done);
    std::memcpy(&data[done], part.data(), part.size());
    done += part.size();
  }
}

Bytes pattern(std::size_t bytes, std::uint64_t seed) {
  Bytes data(bytes);
  fill(data, seed);
  return data;
}

bool holds(std::span<const std::byte> data, std::uint64_t seed) {
  for (std::size_t done = 0; done < data.size();) {
    const std::span<const std::byte> part = stretch(seed, done, data.size() - done);
    if (std::memcmp(&data[done], part.data(), part.size()) != 0) return false;
    done += part.size();
  }
  return true;
}

}  // namespace accl::plugin::test
