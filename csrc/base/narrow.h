#pragma once

#include <cstddef>

#include "accl/types.h"
#include "base/numbers.h"

// How float32 elements are stored for a compressed call's network leg.
//
// bfloat16 has float32's range, and is stored plainly. float16 has not, so each run of kNarrowRun
// elements starts with a scale: the high half of the float32 power of two that its values are to be
// multiplied by. The scale puts the run's largest finite value just below 2^15.
//
// A run of int8 starts with the high half of a float32 too, which is any normal number: the least
// that puts the run's largest finite value within kInt8Largest. The three codes beyond that stand
// for the infinities and NaN.
namespace accl {

inline constexpr std::size_t kNarrowRun = 256;
inline constexpr std::size_t kNarrowScaleBytes = 2;
inline constexpr int kInt8Largest = 126;

// How many times fewer bytes cross the network, leaving the scales aside.
constexpr int narrowing_of(Compression compression) {
  if (compression == Compression::kNone) return 1;
  return compression == Compression::kInt8 ? 4 : 2;
}

// The size of what is `wide_bytes` long as float32.
constexpr std::size_t narrow_bytes(Compression compression, std::size_t wide_bytes) {
  if (compression == Compression::kNone) return wide_bytes;
  const std::size_t scales =
      compression == Compression::kBFloat16 ? 0 : divide_up(wide_bytes, kNarrowRun * sizeof(float));
  return (wide_bytes / narrowing_of(compression)) + (scales * kNarrowScaleBytes);
}

}  // namespace accl
