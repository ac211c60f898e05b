#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "base/numbers.h"

namespace accl {

// The cores that each of so many ranks has beyond two, which its program and its engine keep.
// It counts those that this thread may run on, within its container's quota.
int spare_cores(int ranks);

// Helpers for the thread that holds a rank's engine: they take parts of its sums, and its sockets.
// It does whatever none of them has taken, so it never waits for one to wake up. Only as many are
// started and woken as the work of the last moments has called for.
class ThreadPool {
 public:
  // Work that goes on while the engine does other things. It must not throw.
  class Task {
   public:
    explicit Task(std::function<void()> work) : work_(std::move(work)) {}

    bool is_done() const { return is_done_; }

   private:
    friend class ThreadPool;

    std::function<void()> work_;
    Clock::time_point queued_at_;
    std::atomic<bool> is_done_{true};
  };

  // Helpers run where this thread may run now, even if it later keeps to one core.
  ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // These two are for any thread. There are no helpers before the first limit, and the lowest
  // holds.
  void limit_to(int helpers);
  void keep_to_node(int numa_node) { numa_node_ = numa_node; }

  // Calls `work`, which must not throw, once for each part. Returns when all have been done.
  void share(std::size_t parts, const std::function<void(std::size_t part)>& work);
  // Without helpers, this does the task itself.
  void start(Task& task);
  // Returns once the task is done. It must be before it is started again, or destroyed.
  void finish(Task& task);
  // For an engine that has only tasks to wait for. Does one that the helpers are slow to take.
  void help();
  // How many it would wake now.
  int helpers() const { return std::clamp(limit_.load(), 0, wanted_); }

 private:
  struct Helper {
    std::atomic<std::uint32_t> wake_ups{0};
    int numa_node = -1;
    std::thread thread;
  };

  void wake(std::size_t count);
  bool do_a_part() noexcept;
  template <typename Choose>
  bool do_a_task(const Choose& choose) noexcept;
  void run(Task& task) noexcept;
  void serve(Helper& helper);
  void measure(Clock::time_point start);

  cpu_set_t cpus_{};
  std::atomic<int> limit_{-1};
  std::atomic<int> numa_node_{-1};
  const std::function<void(std::size_t)>* work_ = nullptr;  // Fixed while a part is unfinished.
  std::atomic<std::size_t> unclaimed_{0};
  std::atomic<std::size_t> unfinished_{0};
  std::mutex mutex_;
  std::deque<Task*> queued_;           // Under the mutex.
  std::atomic<std::size_t> tasks_{0};  // Those, and the ones that are running.
  std::atomic<bool> stopping_{false};
  std::deque<Helper> helpers_;

  // The time that parts and tasks have taken on all threads, and the time in which they did.
  std::atomic<Clock::rep> worked_{0};
  Clock::duration elapsed_{};
  Clock::time_point last_end_;
  int wanted_ = 0;
};

}  // namespace accl
