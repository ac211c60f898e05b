#include "runtime/core/progress_engine.h"

#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>

#include <algorithm>

#include "base/error.h"
#include "base/spin.h"
#include "base/thread.h"
#include "transport/shm/doorbell.h"

namespace accl::runtime {
namespace {

using std::chrono::microseconds;

// A wait spins, then yields so that a rank on the same core can run, then sleeps.
constexpr auto kSpin = microseconds(2);
constexpr auto kYield = microseconds(400);
// After a CUDA call the next is often close behind, and waking up would cost more than the call.
constexpr auto kDeviceYield = microseconds(1500);
constexpr auto kDeviceNap = microseconds(2000);
// After half a second, naps grow again, or the waking alone would take 3% of a core.
constexpr auto kLongestDeviceNap = microseconds(10000);
constexpr auto kThrottledNap = microseconds(500);
constexpr int kPassesPerClockReading = 8;

}  // namespace

ProgressEngine::ProgressEngine(Machine& machine, transport::Poller& poller,
                               std::atomic<std::uint32_t>& asleep)
    : machine_(machine), poller_(poller), asleep_(asleep) {}

void ProgressEngine::start() {
  thread_ = thread_without_signals([this] { serve(); });
}

ProgressEngine::~ProgressEngine() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  for_thread_.notify_one();
  transport::wake(poller_.waker());
  if (thread_.joinable()) thread_.join();
}

void ProgressEngine::post(std::function<void()> task, bool will_wait) {
  std::unique_lock lock(mutex_);
  inbox_.push_back(std::move(task));
  has_mail_.store(true, std::memory_order_relaxed);
  if (is_held_) {
    lock.unlock();
    transport::Doorbell::fence();
    if (asleep_.load(std::memory_order_relaxed) != 0) transport::wake(poller_.waker());
  } else if (!will_wait) {
    wants_thread_ = true;
    lock.unlock();
    for_thread_.notify_one();
  }
}

void ProgressEngine::check_process() const {
  if (inherited()) {
    fail(ErrorCode::kInvalidArgument,
         "this group belongs to the parent process, and cannot be used after a fork");
  }
}

void ProgressEngine::run(const std::function<void()>& task) {
  check_process();
  std::atomic<bool> done = false;
  std::exception_ptr error;
  post(
      [&, this] {
        try {
          task();
        } catch (...) {
          error = std::current_exception();
        }
        ProgressEngine& engine = *this;  // The caller's frame may be gone once it sees `done`.
        done = true;
        engine.notify();
      },
      true);
  while (!wait(done, kTick)) {
  }
  if (error) std::rethrow_exception(error);
}

bool ProgressEngine::pass() {
  const bool had_mail = has_mail_.load(std::memory_order_relaxed);
  if (had_mail) {
    {
      const std::scoped_lock lock(mutex_);
      mail_.swap(inbox_);
      has_mail_.store(false, std::memory_order_relaxed);
    }
    for (const std::function<void()>& task : mail_) task();
    mail_.clear();
  }
  return machine_.advance() || had_mail;
}

void ProgressEngine::sleep(Clock::duration limit) {
  asleep_.store(1, std::memory_order_relaxed);
  transport::Doorbell::fence();
  if (pass()) {
    last_move_ = Clock::now();
  } else {
    poller_.poll(limit);
  }
  asleep_.store(0, std::memory_order_relaxed);
}

void ProgressEngine::drive(const std::atomic<bool>* done, Clock::duration limit) {
  const auto finished = [&] { return done != nullptr && done->load(std::memory_order_relaxed); };
  Clock::time_point deadline{};
  for (;;) {
    bool moved = false;
    for (int passes = 0; passes < kPassesPerClockReading && !moved; ++passes) {
      moved = pass();
      if (finished()) return;
      if (machine_.uses_sockets()) {
        poller_.poll({});
        break;
      }
      cpu_relax();
    }
    const Clock::time_point now = Clock::now();
    if (deadline == Clock::time_point{}) {
      deadline = now + limit;
      if (done != nullptr) last_move_ = now;
    }
    if (moved) last_move_ = now;
    if (now >= next_tick_) {
      next_tick_ = now + kTick;
      poller_.poll({});
      pass();
      machine_.tick(now);
      if (finished()) return;
    }
    if (now >= deadline || stopping_) return;

    const Pending pending = machine_.pending();
    if (pending == Pending::kPolled) last_polled_ = now;
    const bool near_device = now - last_polled_ < kDeviceYield;
    if (done == nullptr && pending == Pending::kNothing && !near_device) return;
    const Clock::duration idle = now - last_move_;
    if (idle < kSpin) continue;
    // With the wire full, nothing is gained by looking at it all the time.
    const bool throttled = machine_.is_throttled();
    if (idle < (near_device ? kDeviceYield : kYield) && (near_device || !throttled)) {
      sched_yield();
      continue;
    }
    Clock::duration nap = std::min(deadline, next_tick_) - now;
    // A nap is a small part of the time already waited, which bounds the delay that it adds.
    if (near_device)
      nap = std::min(
          {nap, idle / 32, std::clamp<Clock::duration>(idle / 256, kDeviceNap, kLongestDeviceNap)});
    if (throttled) nap = std::min(nap, std::max<Clock::duration>(kThrottledNap, idle / 8));
    sleep(nap);
    if (finished()) return;
  }
}

void ProgressEngine::resign(std::unique_lock<std::mutex>& lock) {
  const bool unfinished = machine_.pending() != Pending::kNothing;
  lock.lock();
  hand_over(unfinished);
}

void ProgressEngine::hand_over(bool unfinished) {
  is_held_ = false;
  wants_thread_ = unfinished || !inbox_.empty();
  if (followers_ != 0) for_followers_.notify_all();
  if (wants_thread_) for_thread_.notify_one();
}

// With the engine free and no call for it, nothing is pending, so a turn neglects nothing.
ProgressEngine::Turn::Turn(ProgressEngine& engine) : engine_(engine) {
  const std::scoped_lock lock(engine.mutex_);
  taken_ = !engine.is_held_ && !engine.wants_thread_ && engine.inbox_.empty();
  engine.is_held_ |= taken_;
}

ProgressEngine::Turn::~Turn() {
  if (!taken_) return;
  const std::scoped_lock lock(engine_.mutex_);
  engine_.hand_over(false);
}

bool ProgressEngine::wait(const std::atomic<bool>& done, Clock::duration limit) {
  std::unique_lock lock(mutex_);
  if (is_held_) {
    const Clock::time_point start = Clock::now();
    const auto can_go_on = [&] { return done || !is_held_; };
    while (!can_go_on() && Clock::now() - start < microseconds(30)) {
      lock.unlock();
      sched_yield();
      lock.lock();
    }
    ++followers_;
    const bool in_time = for_followers_.wait_until(lock, start + limit, can_go_on);
    --followers_;
    if (!in_time) return false;
    limit -= Clock::now() - start;
  }
  if (done) return true;
  is_held_ = true;
  lock.unlock();
  drive(&done, limit);
  resign(lock);
  return done;
}

void ProgressEngine::notify() {
  // Both this and the flag are sequentially consistent: a follower that we miss sees the flag.
  if (followers_ == 0) return;
  const std::scoped_lock lock(mutex_);
  for_followers_.notify_all();
}

void ProgressEngine::serve() {
  pthread_setname_np(pthread_self(), "accl-progress");
  prctl(PR_SET_TIMERSLACK, 1000);  // In nanoseconds. The default would double the shortest naps.
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    // An idle rank still answers its peers' questions, once a tick.
    for_thread_.wait_for(lock, kTick, [&] { return stopping_ || (wants_thread_ && !is_held_); });
    if (is_held_ || stopping_) continue;
    is_held_ = true;
    lock.unlock();
    drive(nullptr, std::chrono::hours(1));
    resign(lock);
  }
}

}  // namespace accl::runtime
