#pragma once

#include <cstdint>

namespace accl::cuda {

inline constexpr std::uint32_t kLogEntries = 1024;
inline constexpr unsigned kMostStageBlocks = 8;  // For each direction.
// Added to a count of slices, it tells the stage kernel to end after those, and is its answer.
inline constexpr std::uint32_t kStop = 1U << 31;

// The words in pinned memory through which a rank's streams and its CPU hand slots back and forth.
// One call at a time holds them. They count that call's slices from zero, and the CPU resets them
// afterwards, so a call behaves the same when a graph replays it.
struct SyncFlags {
  // A stream waits for zero, then writes its call's number, which announces the call to the CPU.
  alignas(128) std::uint32_t holder;
  // Each block of the stage kernel writes the number here instead, and the CPU then sets `holder`.
  std::uint32_t arrived[2 * kMostStageBlocks];

  alignas(128) std::uint32_t may_copy_out;  // CPU: slices whose slot is free.
  alignas(128) std::uint32_t may_copy_in;   // CPU: slices whose results are ready.
  // Stream: slices that are in their slot, and whose results are on the GPU. The stage kernel has a
  // count for each block, and anything else uses the first.
  alignas(128) std::uint32_t copied_out[kMostStageBlocks];
  alignas(128) std::uint32_t copied_in[kMostStageBlocks];
  // CPU: how many uncaptured calls have ended. Never reset. It orders calls across streams.
  alignas(128) std::uint32_t ended;

  // A call that one kernel runs alone takes no flag, and never waits for the CPU. It enters its
  // number in this ring, and the CPU follows behind to check it, and clears the entry.
  alignas(128) std::uint32_t log[kLogEntries];
  alignas(128) std::uint32_t log_ended;  // Kernel: how many of those calls have ended.
  alignas(128) std::uint32_t log_taken;  // CPU: how many entries it has cleared.
  // CPU: whether the group has failed. A waiting kernel then gives up.
  alignas(128) std::uint32_t aborted;
  // Kernel: what it has read back from each neighbour's GPU, for TransferLinks.
  alignas(128) std::uint64_t probes[16][2];
};

}  // namespace accl::cuda
