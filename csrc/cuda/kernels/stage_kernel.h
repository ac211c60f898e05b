#pragma once

#include <cstdint>

#include "plan_kernel.h"
#include "relay_kernel.h"

// What the stage kernel and the host agree on.
//
// The kernel stays on the GPU for a whole call, and runs the copies that the CPU lists for each
// slice. So it is one launch at any size, and while it waits it holds up no hardware queue. Half of
// its blocks copy out, and half copy in.
namespace accl::cuda {

inline constexpr int kStageThreads = 512;
// Each direction's lists take this many places in turn.
inline constexpr std::uint32_t kStageLists = 16;

// The start of a list. Its RelayCopies follow.
struct StageHeader {
  std::uint64_t copies;
  // For a plan's kernel steps: where the slice lies in the message, and its slot in the ring.
  std::uint64_t offset;
  std::uint64_t chunk_bytes;
  std::uint64_t slot_offset;
};

// The start of a list, which is all of most. Each block has its own copy, for the reason that it
// has its own flag.
inline constexpr unsigned kHeadCopies = 9;
struct alignas(128) ListHead {
  StageHeader header;
  RelayCopy copies[kHeadCopies];
};

struct ListHeads {
  ListHead of[2 * kMostStageBlocks][kStageLists];
};

struct StageArguments {
  std::uint64_t sync_flags;
  std::uint64_t heads;
  std::uint64_t lists;  // Those that go out, and then those that come in.
  std::uint64_t timeout_ns;
  std::uint32_t list_bytes;
  std::uint32_t call;
  std::uint32_t slices;
  Addend addend;
};

// For a plan that also has kernel steps. `plan.pass` goes out, and `plan.registered` comes in.
struct StagePlanArguments {
  StageArguments stage;
  PlanArguments plan;
  std::uint64_t bank_bytes;
};

}  // namespace accl::cuda
