#pragma once

#include <cstdint>

#include "plan_kernel.h"

namespace accl::cuda {

inline constexpr int kRelayThreads = 1024;
inline constexpr unsigned kMostRelayCopies = 16;  // Each way.

struct RelayCopy {
  std::uint64_t target;
  std::uint64_t source;
  std::uint64_t bytes;
};

// Where the GPU adds a rank's own block, each copy that comes in folds in what lies `shift` beyond
// its target.
struct Addend {
  std::uint64_t shift;
  std::uint32_t divisor;  // Zero if the call has none.
  Element element;
  Fold fold;
};

inline constexpr int kFoldThreads = 512;

struct FoldArguments {
  RelayCopy copy;
  Addend addend;
};

struct RelayArguments {
  SyncFlags* sync_flags;
  Addend addend;
  std::uint64_t timeout_ns;
  std::uint32_t call;
  std::uint16_t copies_out;
  std::uint16_t copies_in;
  RelayCopy copies[2 * kMostRelayCopies];  // Those that go out are first.
};

}  // namespace accl::cuda
