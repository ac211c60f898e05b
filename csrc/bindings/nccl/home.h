#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

namespace accl::nccl {

// A thread that runs tasks in order. It starts with the first one.
class Worker {
 public:
  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  std::future<void> post(std::function<void()> task);

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::packaged_task<void()>> tasks_;
  bool stopping_ = false;
  std::thread thread_;
};

// The threads that stand for one rank.
//
// The core tells ranks apart by the thread that makes their groups, while an NCCL program may make
// many ranks on one thread, and need not wait for them. So a home's thread makes them instead. The
// communicators of one home share staging memory, connections and the order of their CUDA calls.
class Home {
 public:
  // A home that this thread has used for `device` and that is not forming a communicator, or else a
  // new one. Two ranks of a communicator form at the same time, so they never get the same home.
  static std::shared_ptr<Home> claim(int device);

  explicit Home(int device);

  bool try_to_claim() { return !*retired_ && !claimed_.exchange(true); }
  void release() { claimed_ = false; }
  // Once set, no new communicator comes here: a failed call may still hold the staging memory.
  const std::shared_ptr<std::atomic<bool>>& retired() const { return retired_; }

  Worker& maker() { return maker_; }
  // Makes this rank's calls when a group has several ranks', which block until all have enqueued.
  Worker& caller() { return caller_; }

 private:
  int device_;
  pid_t process_;
  std::atomic<bool> claimed_ = true;
  std::shared_ptr<std::atomic<bool>> retired_ = std::make_shared<std::atomic<bool>>();
  Worker maker_;
  Worker caller_;
};

}  // namespace accl::nccl
