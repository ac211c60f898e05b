#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace accl::plugin::test {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = kKiB * kKiB;

using Bytes = std::vector<std::byte>;

// Bytes that differ with the seed, and all along their length.
void fill(std::span<std::byte> data, std::uint64_t seed);
Bytes pattern(std::size_t bytes, std::uint64_t seed);
bool holds(std::span<const std::byte> data, std::uint64_t seed);

}  // namespace accl::plugin::test
