#include "base/thread_pool.h"

#include <fstream>
#include <system_error>
#include <utility>

#include "base/numa.h"
#include "base/thread.h"

namespace accl {
namespace {

constexpr int kMostHelpers = 7;  // More would only wait for memory.
// The share of its time that a thread should spend on parts. The engine has other work too.
constexpr double kLoadOfEach = 1.0 / 3;
constexpr auto kSampleTime = std::chrono::microseconds(500);
// A longer pause is one between calls, which says nothing of how heavy they are.
constexpr auto kLongestPause = std::chrono::microseconds(500);
constexpr auto kNextPartDue = std::chrono::microseconds(200);
// A helper that is awake and free takes a task well within this time.
constexpr auto kTaskOverdue = std::chrono::microseconds(100);

int within_quota(int cores) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return cores;
  return static_cast<int>(std::min<std::int64_t>(cores, quota / period));
}

}  // namespace

int spare_cores(int ranks) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 0;
  return std::max((within_quota(CPU_COUNT(&allowed)) / ranks) - 2, 0);
}

ThreadPool::ThreadPool() { sched_getaffinity(0, sizeof cpus_, &cpus_); }

ThreadPool::~ThreadPool() {
  stopping_ = true;
  for (Helper& helper : helpers_) {
    ++helper.wake_ups;
    helper.wake_ups.notify_one();
    helper.thread.join();
  }
}

void ThreadPool::limit_to(int helpers) {
  helpers = std::min(helpers, kMostHelpers);
  int limit = limit_;
  while ((limit < 0 || helpers < limit) && !limit_.compare_exchange_weak(limit, helpers)) {
  }
}

void ThreadPool::wake(std::size_t count) {
  while (helpers_.size() < count) {
    Helper& helper = helpers_.emplace_back();
    try {
      helper.thread = thread_without_signals([this, &helper] { serve(helper); });
    } catch (const std::system_error&) {
      helpers_.pop_back();
      count = helpers_.size();
      limit_to(static_cast<int>(count));
    }
  }
  for (std::size_t index = 0; index < count; ++index) {
    ++helpers_[index].wake_ups;
    helpers_[index].wake_ups.notify_one();
  }
}

void ThreadPool::share(std::size_t parts, const std::function<void(std::size_t)>& work) {
  if (limit_ <= 0 || parts == 0) {
    for (std::size_t part = 0; part < parts; ++part) work(part);
    return;
  }
  const Clock::time_point start = Clock::now();
  work_ = &work;
  unfinished_ = parts;
  unclaimed_ = parts;
  wake(std::min<std::size_t>(parts - 1, helpers()));
  while (unfinished_ != 0) {
    if (!do_a_part()) std::this_thread::yield();
  }
  measure(start);
}

void ThreadPool::start(Task& task) {
  if (limit_ <= 0) return task.work_();
  const Clock::time_point start = task.queued_at_ = Clock::now();
  task.is_done_ = false;
  const std::size_t tasks = ++tasks_;
  if (helpers() == 0) {
    run(task);
  } else {
    {
      const std::scoped_lock lock(mutex_);
      queued_.push_back(&task);
    }
    wake(std::min<std::size_t>(tasks, helpers()));
  }
  measure(start);
}

void ThreadPool::run(Task& task) noexcept {
  const Clock::time_point start = Clock::now();
  task.work_();
  worked_ += (Clock::now() - start).count();
  --tasks_;
  task.is_done_ = true;
}

// Takes the first that `choose` accepts.
template <typename Choose>
bool ThreadPool::do_a_task(const Choose& choose) noexcept {
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::find_if(queued_, choose);
  if (found == queued_.end()) return false;
  Task& task = **found;
  queued_.erase(found);
  lock.unlock();
  run(task);
  return true;
}

void ThreadPool::finish(Task& task) {
  if (task.is_done() || do_a_task([&](const Task* one) { return one == &task; })) return;
  while (!task.is_done()) std::this_thread::yield();
}

void ThreadPool::help() {
  const Clock::time_point overdue = Clock::now() - kTaskOverdue;
  if (!do_a_task([&](const Task* one) { return one->queued_at_ < overdue; }))
    std::this_thread::yield();
}

void ThreadPool::measure(Clock::time_point start) {
  const Clock::time_point now = Clock::now();
  elapsed_ += (now - start) + std::min<Clock::duration>(start - last_end_, kLongestPause);
  last_end_ = now;
  if (elapsed_ < kSampleTime) return;
  const double load =
      to_seconds(Clock::duration(worked_.exchange(0))) / to_seconds(std::exchange(elapsed_, {}));
  // It falls by steps, so that one light moment does not put all helpers to sleep.
  wanted_ = std::max(static_cast<int>(load / kLoadOfEach), wanted_ - 1);
}

bool ThreadPool::do_a_part() noexcept {
  std::size_t left = unclaimed_;
  while (left != 0 && !unclaimed_.compare_exchange_weak(left, left - 1)) {
  }
  if (left == 0) return false;
  const Clock::time_point start = Clock::now();
  (*work_)(left - 1);
  worked_ += (Clock::now() - start).count();
  --unfinished_;
  return true;
}

void ThreadPool::serve(Helper& helper) {
  pthread_setname_np(pthread_self(), "accl-helper");
  sched_setaffinity(0, sizeof cpus_, &cpus_);
  for (std::uint32_t seen = helper.wake_ups; !stopping_; seen = helper.wake_ups) {
    const int node = numa_node_;
    if (std::exchange(helper.numa_node, node) != node && node >= 0) {
      confine_to_node(pthread_self(), node);
    }
    while (do_a_part() || do_a_task([](const Task*) { return true; })) {
    }
    const Clock::time_point deadline = Clock::now() + kNextPartDue;
    while (helper.wake_ups == seen && Clock::now() < deadline) std::this_thread::yield();
    helper.wake_ups.wait(seen);
  }
}

}  // namespace accl
