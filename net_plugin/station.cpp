#include "station.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace accl::plugin {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// Copying less than this takes about as long as waking the worker.
constexpr std::size_t kBulkBytes = 256 * kKiB;
// The next large message is often close behind the last.
constexpr auto kOvertime = microseconds(200);
constexpr auto kSpinTime = microseconds(30);
// No event tells a link that acknowledgements have made room, so naps start short.
constexpr auto kShortestNap = microseconds(100);
constexpr auto kLongestNap = milliseconds(10);
constexpr auto kBriefRest = milliseconds(1);
constexpr auto kRest = milliseconds(50);

}  // namespace

void Station::run(const std::function<void(Switchboard&)>& task) {
  ++queued_;
  wake_if_asleep();
  const std::scoped_lock turn(turn_);
  --queued_;
  task(switchboard_);
}

std::unique_lock<std::mutex> Station::try_turn() {
  if (on_shift_.load(std::memory_order_relaxed) || queued_.load(std::memory_order_relaxed) != 0) {
    return {};
  }
  std::unique_lock turn(turn_, std::try_to_lock);
  if (turn) attended_ = true;
  return turn;
}

void Station::help() {
  if (const auto turn = try_turn()) {
    poller_.poll({});
    switchboard_.progress();
  }
}

void Station::advance(const Lane& lane) {
  if (lane.peer() != nullptr) switchboard_.progress(*lane.peer());
  if (lane.peer() != nullptr && lane.peer()->bulk_bytes() >= kBulkBytes) call_worker();
}

void Station::help(const Lane& lane) {
  if (const auto turn = try_turn()) {
    poller_.poll({});
    advance(lane);
  }
}

void Station::on_send(const Lane& lane, std::size_t bytes) {
  if (bytes >= kBulkBytes) {
    call_worker();
  } else if (const auto turn = try_turn()) {
    advance(lane);
    return;
  }
  wake_if_asleep();
}

void Station::on_receive() { wake_if_asleep(); }

void Station::call_worker() {
  if (on_shift_.exchange(true)) return;
  // The worker is now either past its look at the flag, and waiting, or yet to look.
  std::unique_lock(rest_mutex_).unlock();
  called_.notify_one();
}

// This flag, `queued_` and the lanes' counts of requests are sequentially consistent. So either the
// worker's last look before it sleeps finds the news, or whoever brings it finds the flag raised.
void Station::wake_if_asleep() {
  if (asleep_ && asleep_.exchange(false)) transport::wake(poller_.waker());
}

bool Station::sleep(Clock::duration limit) {
  asleep_ = true;
  const bool moved = switchboard_.progress();
  if (!moved && queued_ == 0) poller_.poll(limit);
  asleep_ = false;
  return moved;
}

void Station::work_a_shift() {
  // Counted as queued, or NCCL's threads could take every turn.
  ++queued_;
  std::unique_lock turn(turn_);
  --queued_;
  Clock::time_point last_move = Clock::now();
  Clock::time_point last_bulk = last_move;
  Clock::time_point next_tick = last_move;
  // Frequent visits would only get in the way of NCCL's threads.
  const bool is_alone = !std::exchange(attended_, false);
  returns_soon_ = false;
  for (;;) {
    poller_.poll({});
    bool moved = switchboard_.progress();
    returns_soon_ |= moved && is_alone && !on_shift_;
    const Clock::time_point now = Clock::now();
    if (now >= next_tick) {
      switchboard_.tick(now);
      next_tick = now + kRest;
    }
    const std::size_t bulk = switchboard_.bulk_bytes();
    if (bulk >= kBulkBytes) on_shift_ = true;
    if (!on_shift_) return;
    if (bulk != 0) last_bulk = now;
    if (now - last_bulk > kOvertime) break;

    if (queued_ != 0) {
      turn.unlock();
      while (queued_ != 0) std::this_thread::yield();
      turn.lock();
    } else if (!moved && (bulk == 0 || now - last_move < kSpinTime)) {
      std::this_thread::yield();
    } else if (!moved) {
      moved = sleep(std::clamp<Clock::duration>((now - last_move) / 4, kShortestNap, kLongestNap));
    }
    if (moved) last_move = now;
  }
  // A send that is posted just now is not lost: NCCL tests it, and that calls the worker back.
  on_shift_ = false;
}

void Station::rest(bool briefly) {
  std::unique_lock lock(rest_mutex_);
  called_.wait_for(lock, briefly || returns_soon_ ? kBriefRest : kRest,
                   [&] { return on_shift_.load(); });
}

}  // namespace accl::plugin
