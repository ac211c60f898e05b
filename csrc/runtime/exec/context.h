#pragma once

#include <vector>

#include "cuda/staging/slice_pipe.h"
#include "runtime/core/call_queue.h"
#include "runtime/core/control_plane.h"
#include "runtime/core/shm_segment.h"
#include "runtime/exec/slot_pool.h"
#include "runtime/exec/wait_timer.h"
#include "transport/network/network.h"
#include "transport/shm/shm_transport.h"

namespace accl::runtime {

// Follows the steps of a collective, for a trace.
class StepObserver {
 public:
  virtual ~StepObserver() = default;
  virtual void admitted(MemoryType memory, std::uint32_t slice) = 0;
  // A step that was tried at `tried` has run. `message` is a send's or a receive's.
  virtual void ran(const Call& call, const plan::Step& step, std::uint32_t slice, std::size_t bytes,
                   Ticks tried, const transport::Request* message) = 0;
  // Before any of the messages is reused.
  virtual void watch_sends(MemoryType memory) = 0;
};

// What a group's calls run with.
struct ExecContext {
  const Membership& members;
  ShmSegment& segment;
  const ControlPlane& control;
  CallQueue& calls;
  GroupStatus& status;
  WaitTimers& waits;

  // These are shared with the rank's other groups.
  SlotPool& pool;
  transport::Network& network;
  transport::ShmTransport& shm;

  StepObserver* observer = nullptr;
  std::vector<const std::byte*> reduce_inputs;  // Spares each reduction an allocation.
  cuda::SliceCopies copies;                     // And each list of a slice's copies.
};

}  // namespace accl::runtime
