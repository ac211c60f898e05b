#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "accl/work.h"

namespace accl::torch_adapter {

// Runs what must follow a call but may not run on the thread that moves data: a future's
// callbacks, and dropping a tensor, both of which can wait for the GIL.
//
// Tasks run one at a time in the order that their calls completed, so that callbacks which start
// collectives do so in one order on all ranks. But a task may block on a later one, as PowerSGD's
// callbacks do. So a task that another task asked for runs at once beside it, and so does any
// task once the queue has stood still for kTimeout.
class CallbackPool {
 public:
  using Task = std::function<void()>;

  // This process's pool: a forked child gets a new one.
  static CallbackPool& instance();

  // Runs `task`, and destroys it, on one of the pool's threads once all of `works` are done.
  // `waits` is as in Work::then.
  void run_after(const std::vector<Work>& works, Task task, bool waits = true);

  // Lets queued tasks finish, for up to `limit`, and starts none after that. A thread that asks
  // for the GIL while the interpreter shuts down is killed, and takes the process with it.
  void stop(std::chrono::milliseconds limit);

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kTimeout{500};
  static constexpr int kMostIdleThreads = 3;

  void push(Task task, bool nested);
  void add_thread();
  void serve();
  Task take(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> ordered_;
  std::deque<Task> nested_;
  Clock::time_point last_start_;
  int idle_ = 0;  // Never 0 once in use, so that push() need not start a thread.
  int running_ = 0;
  bool stopped_ = false;
};

}  // namespace accl::torch_adapter
