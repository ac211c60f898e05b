#pragma once

#include <cstdint>

#include "plan_kernel.h"

namespace accl::cuda {

inline constexpr int kRelayThreads = 1024;
inline constexpr int kMostRelaySlices = 8;
inline constexpr int kMostRelayBatch = 16;  // Copies of one slice, one way.
// A launch pays for the size of its arguments, so a call with few copies has a kernel of its own.
inline constexpr int kFewRelayCopies = 18;
inline constexpr int kMostRelayCopies = 160;

struct RelayCopy {
  std::uint64_t target;
  std::uint64_t source;
  std::uint64_t bytes;
};

// A reduce_scatter's own block stays on the GPU. Each copy that comes in then folds in what lies
// `shift` beyond its target.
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

struct RelayCall {
  SyncFlags* sync_flags;
  Addend addend;
  std::uint64_t timeout_ns;
  std::uint32_t number;
  std::uint32_t slices;  // Each has a slot of its own.
  // Batch 2s goes out for slice s, and batch 2s + 1 comes in. This is where each starts.
  std::uint8_t starts[(2 * kMostRelaySlices) + 1];
};

template <int kCopies>
struct RelayArguments {
  RelayCall call;
  RelayCopy copies[kCopies];
};

}  // namespace accl::cuda
