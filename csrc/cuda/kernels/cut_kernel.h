#pragma once

#include <cstdint>

#include "plan_kernel.h"

// What the cut kernel and the host agree on.
//
// It runs before an all_to_all whose counts are on the GPU, and turns them into the lists of blocks
// that the host gives any other all_to_all.
namespace accl::cuda {

enum class BadCounts : std::uint8_t { kNone, kNegative, kPastInput, kPastOutput };

// Why the counts cannot be used. It is in pinned memory, and is never cleared: the group fails.
struct alignas(16) Refusal {
  BadCounts reason;
  std::uint64_t rows;  // What the counts add up to.
};

// A greater count adds only this much to a sum, which thus cannot overflow. No buffer has as many.
inline constexpr std::int64_t kMostCount = std::int64_t{1} << 48;

struct CutSide {
  std::uint64_t address;
  std::uint64_t rows;
  std::uint64_t counts;
  std::uint64_t list;  // Gets a ListedBlock for each rank. After a refusal, they are all empty.
};

struct CutArguments {
  CutSide input;
  CutSide output;
  std::uint64_t row_bytes;
  std::uint64_t refusal;
  std::uint32_t ranks;
  bool has_long_counts;  // Of 64 bits, and not 32.
};

}  // namespace accl::cuda
