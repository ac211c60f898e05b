#include "home.h"

#include <unistd.h>

#include <utility>
#include <vector>

namespace accl::nccl {

Worker::~Worker() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

std::future<void> Worker::post(std::function<void()> task) {
  std::unique_lock lock(mutex_);
  if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
  std::future<void> done = tasks_.emplace_back(std::move(task)).get_future();
  lock.unlock();
  changed_.notify_one();
  return done;
}

void Worker::serve() {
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

Home::Home(int device) : device_(device), process_(getpid()) {}

std::shared_ptr<Home> Home::claim(int device) {
  // Another thread's homes may be other ranks, whose calls must not queue behind this one's.
  thread_local std::vector<std::weak_ptr<Home>> used;
  std::erase_if(used, [](const auto& home) { return home.expired(); });
  for (const auto& candidate : used) {
    std::shared_ptr<Home> home = candidate.lock();
    if (home && home->device_ == device && home->process_ == getpid() && home->try_to_claim()) {
      return home;
    }
  }
  auto home = std::make_shared<Home>(device);
  used.push_back(home);
  return home;
}

}  // namespace accl::nccl
