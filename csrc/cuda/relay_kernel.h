#pragma once

#include <cstdint>

#include "gates.h"

namespace accl::cuda {

inline constexpr int kRelayThreads = 1024;
inline constexpr int kMostRelayCopies = 16;

struct RelayCopy {
  std::uint64_t target;
  std::uint64_t source;
  std::uint64_t bytes;
};

struct RelayBatch {
  std::uint64_t count;
  RelayCopy copies[kMostRelayCopies];
};

// A whole call of one slice.
struct RelayArguments {
  Gates* gates;
  std::uint32_t call;
  std::uint64_t patience_ns;
  RelayBatch out;
  RelayBatch in;
};

}  // namespace accl::cuda
