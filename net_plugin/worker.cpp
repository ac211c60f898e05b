#include "worker.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace accl::plugin {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// Copying less than this takes about as long as waking the progress thread.
constexpr std::size_t kBulkBytes = 256 * kKiB;
// The next large message is often close behind the last.
constexpr auto kBulkGap = microseconds(200);
constexpr auto kSpinTime = microseconds(30);
// No event tells a link that acknowledgements have made room, so naps start short.
constexpr auto kShortestNap = microseconds(100);
constexpr auto kLongestNap = milliseconds(10);
constexpr auto kBriefIdleTime = milliseconds(1);
constexpr auto kIdleTime = milliseconds(50);

}  // namespace

void Worker::run(const std::function<void(ConnectionManager&)>& task) {
  ++queued_;
  wake_if_asleep();
  const std::scoped_lock lock(mutex_);
  --queued_;
  task(manager_);
}

std::unique_lock<std::mutex> Worker::try_lock() {
  if (active_.load(std::memory_order_relaxed) || queued_.load(std::memory_order_relaxed) != 0) {
    return {};
  }
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock) attended_ = true;
  return lock;
}

void Worker::try_progress() {
  if (const auto lock = try_lock()) {
    poller_.poll({});
    manager_.progress();
  }
}

void Worker::advance(const Connection& connection) {
  if (connection.peer() != nullptr) manager_.progress(*connection.peer());
  if (connection.peer() != nullptr && connection.peer()->bulk_bytes() >= kBulkBytes) activate();
}

void Worker::try_progress(const Connection& connection) {
  if (const auto lock = try_lock()) {
    poller_.poll({});
    advance(connection);
  }
}

void Worker::on_send(const Connection& connection, std::size_t bytes) {
  if (bytes >= kBulkBytes) {
    activate();
  } else if (const auto lock = try_lock()) {
    advance(connection);
    return;
  }
  wake_if_asleep();
}

void Worker::on_receive() { wake_if_asleep(); }

void Worker::activate() {
  if (active_.exchange(true)) return;
  // The thread is now either past its look at the flag, and waiting, or yet to look.
  std::unique_lock(idle_mutex_).unlock();
  activated_.notify_one();
}

// This flag, `queued_` and the connections' counts of requests are sequentially consistent. So
// either the thread's last look before it sleeps finds the news, or whoever brings it finds the
// flag raised.
void Worker::wake_if_asleep() {
  if (asleep_ && asleep_.exchange(false)) transport::wake(poller_.waker());
}

bool Worker::sleep(Clock::duration limit) {
  asleep_ = true;
  const bool moved = manager_.progress();
  if (!moved && queued_ == 0) poller_.poll(limit);
  asleep_ = false;
  return moved;
}

void Worker::run_while_active() {
  // Counted as queued, or NCCL's threads could keep the lock from it.
  ++queued_;
  std::unique_lock lock(mutex_);
  --queued_;
  Clock::time_point last_move = Clock::now();
  Clock::time_point last_bulk = last_move;
  Clock::time_point next_tick = last_move;
  // Frequent visits would only get in the way of NCCL's threads.
  const bool is_alone = !std::exchange(attended_, false);
  returns_soon_ = false;
  for (;;) {
    poller_.poll({});
    bool moved = manager_.progress();
    returns_soon_ |= moved && is_alone && !active_;
    const Clock::time_point now = Clock::now();
    if (now >= next_tick) {
      manager_.tick(now);
      next_tick = now + kIdleTime;
    }
    const std::size_t bulk = manager_.bulk_bytes();
    if (bulk >= kBulkBytes) active_ = true;
    if (!active_) return;
    if (bulk != 0) last_bulk = now;
    if (now - last_bulk > kBulkGap) break;

    if (queued_ != 0) {
      lock.unlock();
      while (queued_ != 0) std::this_thread::yield();
      lock.lock();
    } else if (!moved && (bulk == 0 || now - last_move < kSpinTime)) {
      std::this_thread::yield();
    } else if (!moved) {
      moved = sleep(std::clamp<Clock::duration>((now - last_move) / 4, kShortestNap, kLongestNap));
    }
    if (moved) last_move = now;
  }
  // A send that is posted just now is not lost: NCCL tests it, and that activates this thread
  // again.
  active_ = false;
}

void Worker::idle(bool briefly) {
  std::unique_lock lock(idle_mutex_);
  activated_.wait_for(lock, briefly || returns_soon_ ? kBriefIdleTime : kIdleTime,
                      [&] { return active_.load(); });
}

}  // namespace accl::plugin
