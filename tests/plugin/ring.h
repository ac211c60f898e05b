#pragma once

#include <functional>

namespace accl::plugin::test {

struct Ring {
  int ranks = 2;
  int channels = 2;
  int messages = 40;  // On each channel of each rank.
  // Runs first on each rank's thread, and returns the rank's version of the ABI.
  std::function<int(int rank)> prepare;
};

// Runs a thread for each rank, that does what NCCL's proxy does: it keeps eight steps in flight on
// each channel, to the next rank and from the one before. Sizes and pauses are seeded. Throws if
// any byte or size is wrong.
void run(const Ring& ring);

}  // namespace accl::plugin::test
