#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "runtime/core/group_status.h"
#include "runtime/core/shm_segment.h"

namespace accl::runtime {

// Keeps ranks that are threads of one process in step while they enqueue a collective.
//
// Their streams may share a hardware queue, where a wait blocks whatever was enqueued behind it. So
// no rank enqueues a wait until its siblings have enqueued what that wait depends on.
class LaunchBarrier {
 public:
  // Null if the rank has no sibling.
  static std::unique_ptr<LaunchBarrier> of(const Membership& members, const GroupStatus& status);

  LaunchBarrier(const GroupStatus& status, std::shared_ptr<std::vector<SeqFlag>> flags,
                std::size_t own);

  // Before the call enqueues anything, so that a sibling that is still freeing memory or loading a
  // kernel is not blocked by it. Gives up after a moment: only a running call can be diagnosed.
  void arrive();
  void reach(std::uint32_t point) { meet(point + 2, false); }
  // After the last stream operation of so many calls.
  void leave(std::size_t calls);

 private:
  void meet(std::uint32_t round, bool briefly);

  const GroupStatus& status_;
  std::shared_ptr<std::vector<SeqFlag>> flags_;
  std::size_t own_;
  std::uint64_t call_ = 0;
};

}  // namespace accl::runtime
