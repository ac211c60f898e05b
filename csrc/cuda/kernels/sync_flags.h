#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ACCL_ON_BOTH __host__ __device__
#else
#define ACCL_ON_BOTH
#endif

namespace accl::cuda {

inline constexpr unsigned kWarp = 32;
inline constexpr std::uint32_t kLogEntries = 1024;
inline constexpr unsigned kMostStageBlocks = 8;  // For each direction.
// Added to a count of slices, it tells the stage kernel to end after those, and is its answer.
inline constexpr std::uint32_t kStop = 1U << 31;

// What one of a channel's lone kernels leaves for the next: in its GPU's memory, if it has some.
struct alignas(16) KernelState {
  std::uint32_t logged;
  // Where the next packets go in each ring, and how often those have gone round.
  std::uint32_t line;
  std::uint32_t lap;
  std::uint32_t has_given_up;
  std::uint32_t taken;  // A copy of SyncFlags::log_taken, read again only when the log looks full.
  std::uint32_t ended_blocks;
};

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
  // CPU: a copy of one of those two for each block of the stage kernel, or zero between calls.
  // Reads of one word of host memory wait for each other, each for a round trip.
  struct alignas(128) {
    std::uint32_t allowed;
  } blocks[2 * kMostStageBlocks];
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
  alignas(128) KernelState kernel_state;  // Of a channel that has no GPU memory.
  // Kernel: what it has read back from each neighbour's GPU, for TransferLinks.
  alignas(128) std::uint64_t probes[16][2];
};

}  // namespace accl::cuda
