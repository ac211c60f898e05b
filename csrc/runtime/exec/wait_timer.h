#pragma once

#include <cstdint>
#include <vector>

#include "runtime/core/call_queue.h"
#include "runtime/core/operation.h"
#include "runtime/core/shm_segment.h"
#include "runtime/core/ticks.h"
#include "transport/core/link.h"

namespace accl::runtime {

// Charges the time for which host or CUDA collectives stand still to the ranks that cause it.
//
// In a ring or a tree most ranks wait for a neighbour that is itself waiting. So each rank passes
// on whom it has waited for longest in this call, and for how long: in its messages' labels, and in
// its header in the segment. As much of a wait as that explains goes to that rank.
class WaitTimer {
 public:
  WaitTimer(const ShmSegment& segment, const CallQueue& calls, MemoryType memory,
            std::vector<std::int64_t>& nanoseconds_by_rank)
      : members_(segment.members()),
        segment_(segment),
        calls_(calls),
        memory_(memory),
        charged_(nanoseconds_by_rank) {}

  // Before each pass over the call, and after it.
  void before_pass() {
    if (since_ != 0) catch_up();
  }
  void stalled(const Awaited& awaited);
  void moved() { since_ = 0; }

  // Before anything that may release another rank.
  void settle() {
    if (owed_ != 0) charge();
  }
  transport::Label label() {
    settle();
    return {worst_, 0};
  }
  void end_call() {
    settle();
    since_ = worst_ = 0;
  }

 private:
  void catch_up();
  void charge();
  void charge(int rank, std::int64_t nanoseconds);

  const Membership& members_;
  const ShmSegment& segment_;
  const CallQueue& calls_;
  MemoryType memory_;
  std::vector<std::int64_t>& charged_;

  Ticks since_ = 0;  // Zero unless the last pass stalled, which keeps awaited_.message alive.
  Awaited awaited_;
  std::int64_t owed_ = 0;
  // Each is a rank above a count of nanoseconds.
  std::uint64_t heard_ = 0;
  std::uint64_t worst_ = 0;
};

// A group's two timers, which charge one account.
class WaitTimers {
 public:
  WaitTimers(const ShmSegment& segment, const CallQueue& calls)
      : timers_{WaitTimer(segment, calls, MemoryType::kHost, nanoseconds_by_rank),
                WaitTimer(segment, calls, MemoryType::kDevice, nanoseconds_by_rank)} {}

  WaitTimer& operator[](MemoryType memory) { return timers_[static_cast<std::size_t>(memory)]; }

  std::vector<std::int64_t> nanoseconds_by_rank;

 private:
  std::array<WaitTimer, kMemoryTypes> timers_;
};

}  // namespace accl::runtime
