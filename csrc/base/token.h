#pragma once

#include <array>
#include <cstdint>

namespace accl {

// 128 bits that admit whoever knows them.
struct Token {
  std::array<std::uint64_t, 2> words{};

  static Token random();

  // Takes the same time wherever the two differ.
  bool operator==(const Token& other) const {
    return ((words[0] ^ other.words[0]) | (words[1] ^ other.words[1])) == 0;
  }
};

}  // namespace accl
