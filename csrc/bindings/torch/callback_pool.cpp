#include "callback_pool.h"

#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <memory>
#include <thread>
#include <utility>

namespace accl::torch_adapter {
namespace {

thread_local bool on_pool_thread = false;

}  // namespace

CallbackPool& CallbackPool::instance() {
  // Never destroyed: its threads are detached, and its tasks may hold Python objects.
  static CallbackPool* pool = [] {
    pthread_atfork(nullptr, nullptr, [] { pool = new CallbackPool; });
    return new CallbackPool;
  }();
  return *pool;
}

void CallbackPool::run_after(const std::vector<Work>& works, Task task, bool waits) {
  {
    const std::lock_guard lock(mutex_);
    if (idle_ == 0 && !stopped_) add_thread();
  }
  struct Countdown {
    std::atomic<std::size_t> left;
    Task task;
  };
  const auto countdown = std::make_shared<Countdown>(works.size() + 1, std::move(task));
  const auto count = [this, countdown, nested = on_pool_thread](const std::exception_ptr&) {
    // The task is moved out, so the thread that drops the countdown destroys nothing of torch's.
    if (--countdown->left == 0) push(std::exchange(countdown->task, nullptr), nested);
  };
  for (const Work& work : works) work.then(count, waits);
  count(nullptr);
}

void CallbackPool::stop(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit,
                    [&] { return running_ == 0 && ordered_.empty() && nested_.empty(); });
  stopped_ = true;
}

void CallbackPool::push(Task task, bool nested) {
  {
    const std::lock_guard lock(mutex_);
    (nested ? nested_ : ordered_).push_back(std::move(task));
  }
  changed_.notify_all();
}

void CallbackPool::add_thread() {
  std::thread([this] { serve(); }).detach();
  ++idle_;
}

CallbackPool::Task CallbackPool::take(std::unique_lock<std::mutex>& lock) {
  const auto pop = [&](std::deque<Task>& queue) {
    Task task = std::exchange(queue.front(), nullptr);
    queue.pop_front();
    last_start_ = Clock::now();
    return task;
  };
  while (!stopped_) {
    if (!nested_.empty()) return pop(nested_);
    if (ordered_.empty()) {
      changed_.wait(lock);
    } else if (running_ == 0 || Clock::now() >= last_start_ + kTimeout) {
      return pop(ordered_);
    } else {
      changed_.wait_until(lock, last_start_ + kTimeout);
    }
  }
  return nullptr;
}

void CallbackPool::serve() {
  on_pool_thread = true;
  pthread_setname_np(pthread_self(), "accl-callbacks");
  std::unique_lock lock(mutex_);
  while (Task task = take(lock)) {
    ++running_;
    if (--idle_ == 0) add_thread();
    lock.unlock();
    try {
      task();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "ACCL: a future's callback failed: %s\n", error.what());
    }
    task = nullptr;
    lock.lock();
    if (--running_ == 0) changed_.notify_all();
    if (idle_ >= kMostIdleThreads) return;
    ++idle_;
  }
}

}  // namespace accl::torch_adapter
