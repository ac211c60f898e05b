#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/simd.h"

// Lossless coding of arrays of floats. Any bytes come back as they were, whatever they hold.
//
// The exponents of a tensor lie close together, so each block of 256 values keeps its largest, and
// a few bits for each value's distance from it. Of the other bytes it keeps those that are not zero
// throughout. blocks.h has the layout.
namespace accl::codec {

// The size of a value. Bfloat16 and float16 are coded alike.
enum class Width : std::uint8_t { kTwoBytes = 2, kFourBytes = 4 };

// Writes to as many bytes of `code` as `data` has. Returns the size of the code, or that of the
// data if it would be no smaller, and then there is no code.
std::size_t encode(Width width, std::span<const std::byte> data, std::byte* code,
                   Simd simd = chosen_simd());
// Returns false if `code` is not that of as many bytes as `data` has. It may have written to them.
[[nodiscard]] bool decode(Width width, std::span<const std::byte> code, std::span<std::byte> data,
                          Simd simd = chosen_simd());

struct Estimate {
  Width width = Width::kTwoBytes;
  double ratio = 1;  // Of the code's size to the data's.
};

// Codes a few samples both ways, so that nobody need say what the data is.
Estimate estimate(std::span<const std::byte> data);

}  // namespace accl::codec
