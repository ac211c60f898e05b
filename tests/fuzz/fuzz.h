// What a fuzz target defines, and what it may use. A target catches accl::Error and nothing else.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);

namespace accl::fuzz {

using Seeds = std::vector<std::string>;

// Valid inputs to start from. Each target makes its own, with the real encoder where there is one.
Seeds seeds();

// Ends the process unless `condition` holds.
void require(bool condition, const char* file = __builtin_FILE(), int line = __builtin_LINE());

inline std::span<const std::byte> bytes_of(const std::uint8_t* data, std::size_t size) {
  return std::as_bytes(std::span(data, size));
}

inline std::string_view text_of(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

inline std::string seed_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace accl::fuzz
