#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "comm.h"

namespace accl::nccl {

// Making or ending a communicator: a call that waits for other ranks, and moves no user data.
struct AsyncJob {
  std::shared_ptr<Comm> comm;   // The one that it is called on, or else the one that it makes.
  std::shared_ptr<Comm> child;  // The one that it makes, if any. It gets the job's error.
  bool blocking = true;
  std::optional<Collective> collective;  // What the other ranks of `comm` will be waiting in.
  std::function<void()> run;

  // In place of running.
  void drop(const std::exception_ptr& cause) const;
};

// Runs each communicator's jobs in order, beside those of the others. Waits for the blocking
// ones, and returns kInProgress if there are others.
Result run_async_jobs(std::vector<AsyncJob> async_jobs);

}  // namespace accl::nccl
