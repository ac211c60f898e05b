#pragma once

#include <atomic>
#include <barrier>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "accl/communicator.h"
#include "job.h"

namespace accl::bench {

// Lines the ranks up and combines their figures, in the same way whichever library is measured.
// Every thread makes every call. Thread 0 speaks for its process, if there are several.
class Team {
 public:
  explicit Team(const Job& job);

  void join(int thread);
  void leave(int thread);

  // Ranks leave within microseconds of each other, so a clock may start right after.
  void barrier(int thread) { max(thread, 0); }
  double max(int thread, double value) { return combine(thread, value, ReduceOp::kMax); }
  double sum(int thread, double value) { return combine(thread, value, ReduceOp::kSum); }
  // Gives every rank the bytes of rank 0.
  void share(int thread, std::span<std::byte> bytes);

 private:
  double combine(int thread, double value, ReduceOp op);
  // Runs `task` on thread 0 once all threads have come, and then lets them go.
  void meet(int thread, const std::function<void()>& task);

  const Job& job_;
  std::optional<Communicator> processes_;
  std::barrier<> arrived_;
  std::atomic<std::uint64_t> released_ = 0;
  std::vector<double> values_;
  double result_ = 0;
  std::span<std::byte> shared_;
};

}  // namespace accl::bench
