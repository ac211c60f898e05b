#include "runtime/exec/sum_threads.h"

#include <sched.h>

#include <algorithm>

#include "base/numa.h"
#include "base/numbers.h"
#include "base/spin.h"
#include "base/thread.h"

namespace accl::runtime {

int SumThreads::spare_cores(int ranks) {
  constexpr int kMost = 3;  // More would only wait for memory.
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 0;
  return std::clamp((CPU_COUNT(&allowed) / ranks) - 2, 0, kMost);
}

SumThreads::SumThreads(int count, int numa_node) {
  for (int made = 0; made < count; ++made) {
    std::thread& thread = threads_.emplace_back(thread_without_signals([this] { serve(); }));
    if (numa_node >= 0) confine_to_node(thread.native_handle(), numa_node);
  }
}

SumThreads::~SumThreads() {
  stopping_ = true;
  ++wake_ups_;
  wake_ups_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void SumThreads::share(std::size_t parts, const std::function<void(std::size_t)>& work) {
  work_ = &work;
  unfinished_ = parts;
  unclaimed_ = parts;
  ++wake_ups_;
  wake_ups_.notify_all();
  while (unfinished_ != 0) {
    if (!do_a_part()) cpu_relax();
  }
}

bool SumThreads::do_a_part() {
  std::size_t left = unclaimed_;
  while (left != 0 && !unclaimed_.compare_exchange_weak(left, left - 1)) {
  }
  if (left == 0) return false;
  (*work_)(left - 1);
  --unfinished_;
  return true;
}

void SumThreads::serve() {
  constexpr auto kNextSliceDue = std::chrono::microseconds(200);
  pthread_setname_np(pthread_self(), "accl-sum");
  for (std::uint32_t seen = wake_ups_; !stopping_; seen = wake_ups_) {
    while (do_a_part()) {
    }
    const Clock::time_point deadline = Clock::now() + kNextSliceDue;
    while (wake_ups_ == seen && Clock::now() < deadline) std::this_thread::yield();
    wake_ups_.wait(seen);
  }
}

}  // namespace accl::runtime
