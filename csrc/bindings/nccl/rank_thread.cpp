#include "rank_thread.h"

#include <unistd.h>

#include <utility>
#include <vector>

namespace accl::nccl {

TaskThread::~TaskThread() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

std::future<void> TaskThread::post(std::function<void()> task) {
  std::unique_lock lock(mutex_);
  if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
  std::future<void> done = tasks_.emplace_back(std::move(task)).get_future();
  lock.unlock();
  changed_.notify_one();
  return done;
}

void TaskThread::serve() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    std::packaged_task<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

RankThread::RankThread(int device) : device_(device), process_(getpid()) {}

std::shared_ptr<RankThread> RankThread::claim(int device) {
  // Those of another thread may be other ranks, whose calls must not queue behind this one's.
  thread_local std::vector<std::weak_ptr<RankThread>> used;
  std::erase_if(used, [](const auto& rank_thread) { return rank_thread.expired(); });
  for (const auto& candidate : used) {
    std::shared_ptr<RankThread> rank_thread = candidate.lock();
    if (rank_thread && rank_thread->device_ == device && rank_thread->process_ == getpid() &&
        rank_thread->try_to_claim()) {
      return rank_thread;
    }
  }
  auto rank_thread = std::make_shared<RankThread>(device);
  used.push_back(rank_thread);
  return rank_thread;
}

}  // namespace accl::nccl
