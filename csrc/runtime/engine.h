#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/numbers.h"
#include "transport/poller.h"

namespace accl::runtime {

// Decides which thread moves a rank's data. One thread at a time is the driver, and only it touches
// groups and transports, so they need no locks. A thread that waits for a call drives if no one
// else does; the progress thread drives when calls are pending and no one waits.
class Engine {
 public:
  static constexpr auto kTick = std::chrono::milliseconds(50);

  enum class Pending : std::uint8_t {
    kNothing,
    kWakes,  // Whatever is awaited will wake the poller.

    kPolled,  // A GPU is awaited, which can wake no one.
  };

  // What the driver runs.
  class Machine {
   public:
    virtual ~Machine() = default;
    // Does a bounded amount of work, and returns whether anything moved.
    virtual bool advance() = 0;
    // Runs about every kTick, busy or not.
    virtual void tick(Clock::time_point now) = 0;
    virtual Pending pending() const = 0;
    // Whether a link has data queued, and no event will say when there is room for it.
    virtual bool is_throttled() const = 0;
    // Whether data may arrive on sockets, so that each pass must ask the poller.
    virtual bool uses_sockets() const = 0;
  };

  Engine(Machine& machine, transport::Poller& poller, std::atomic<std::uint32_t>& asleep);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  void start();
  pthread_t thread() { return thread_.native_handle(); }

  // Has the driver run `task`, after those posted before. If `will_wait`, the caller goes on to
  // wait(), which saves waking the progress thread.
  void post(std::function<void()> task, bool will_wait = false);

  // Makes this thread the driver for a moment, if there is none and no task is waiting.
  class Turn {
   public:
    explicit Turn(Engine& engine);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    explicit operator bool() const { return taken_; }

   private:
    Engine& engine_;
    bool taken_ = false;
  };

  // Returns once `done` is set, which only the driver may do, or false after `limit`.
  bool wait(const std::atomic<bool>& done, Clock::duration limit);
  // For the driver, after it sets such a flag.
  void notify();

 private:
  bool pass();
  void sleep(Clock::duration limit);
  // Drives until `done` or for `limit`. Without `done`, until nothing has been pending for a while.
  void drive(const std::atomic<bool>* done, Clock::duration limit);
  void resign(std::unique_lock<std::mutex>& lock);
  void hand_over(bool unfinished);  // Under the mutex.
  void serve();

  Machine& machine_;
  transport::Poller& poller_;
  std::atomic<std::uint32_t>& asleep_;

  std::mutex mutex_;
  std::condition_variable for_followers_;
  std::condition_variable for_thread_;
  std::vector<std::function<void()>> inbox_;
  bool has_driver_ = false;
  bool wants_thread_ = false;
  std::atomic<bool> has_mail_{false};
  std::atomic<bool> stopping_{false};
  std::atomic<int> followers_{0};

  // The driver's own.
  std::vector<std::function<void()>> mail_;
  Clock::time_point last_move_;
  Clock::time_point next_tick_;
  Clock::time_point last_polled_;

  std::thread thread_;
};

}  // namespace accl::runtime
