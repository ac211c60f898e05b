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
class TaskThread {
 public:
  TaskThread() = default;
  TaskThread(const TaskThread&) = delete;
  TaskThread& operator=(const TaskThread&) = delete;
  ~TaskThread();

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
// many ranks on one thread, and need not wait for them. So maker() makes them instead. The
// communicators of one RankThread share staging memory and connections.
class RankThread {
 public:
  // One that the calling thread has used for `device` and that is not forming a communicator, or
  // else a new one. Two ranks of a communicator form at the same time, so they never share one.
  static std::shared_ptr<RankThread> claim(int device);

  explicit RankThread(int device);

  bool try_to_claim() { return !claimed_.exchange(true); }
  void release() { claimed_ = false; }
  TaskThread& maker() { return maker_; }
  // Makes this rank's calls when a group has several ranks', which block until all have enqueued.
  TaskThread& caller() { return caller_; }

 private:
  int device_;
  pid_t process_;
  std::atomic<bool> claimed_ = true;
  TaskThread maker_;
  TaskThread caller_;
};

}  // namespace accl::nccl
