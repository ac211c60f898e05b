#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/fd.h"
#include "base/numbers.h"
#include "transport/core/poller.h"

namespace accl::runtime {

// Decides which thread moves a rank's data. One thread at a time holds the engine, and only it
// touches groups and transports, so they need no locks. A thread that waits for a call takes it if
// it is free; the progress thread takes it when calls are pending and no one waits.
class ProgressEngine {
 public:
  static constexpr auto kTick = std::chrono::milliseconds(50);

  enum class Pending : std::uint8_t {
    kNothing,
    kWakes,  // Whatever is awaited will wake the poller.

    kPolled,  // A GPU is awaited, which can wake no one.
  };

  // What the engine runs.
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

  ProgressEngine(Machine& machine, transport::Poller& poller, std::atomic<std::uint32_t>& asleep);
  ProgressEngine(const ProgressEngine&) = delete;
  ProgressEngine& operator=(const ProgressEngine&) = delete;
  ~ProgressEngine();

  void start();
  pthread_t thread() { return thread_.native_handle(); }

  // Has the engine run `task`, after those posted before. If `will_wait`, the caller goes on to
  // wait(), which saves waking the progress thread.
  void post(std::function<void()> task, bool will_wait = false);

  // Has the engine run `task`, and returns when it has. Its exception is thrown here.
  void run(const std::function<void()>& task);

  // Whether this process is a forked child of the one that made it.
  bool inherited() const { return generation_ != fork_generation(); }
  // Throws if so.
  void check_process() const;

  // Gives this thread the engine for a moment, if it is free and no task is waiting.
  class Turn {
   public:
    explicit Turn(ProgressEngine& engine);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    explicit operator bool() const { return taken_; }

   private:
    ProgressEngine& engine_;
    bool taken_ = false;
  };

  // Returns once `done` is set, which only the engine may do, or false after `limit`.
  bool wait(const std::atomic<bool>& done, Clock::duration limit);
  // For the engine, after it sets such a flag.
  void notify();

 private:
  bool pass();
  void sleep(Clock::duration limit);
  // Drives until `done` or for `limit`. Without `done`, until nothing has been pending for a while.
  void drive(const std::atomic<bool>* done, Clock::duration limit);
  void resign(std::unique_lock<std::mutex>& lock);
  void hand_over(bool unfinished);  // Under the mutex.
  void serve();

  std::uint32_t generation_ = fork_generation();
  Machine& machine_;
  transport::Poller& poller_;
  std::atomic<std::uint32_t>& asleep_;

  std::mutex mutex_;
  std::condition_variable for_followers_;
  std::condition_variable for_thread_;
  std::vector<std::function<void()>> inbox_;
  bool is_held_ = false;
  bool wants_thread_ = false;
  std::atomic<bool> has_mail_{false};
  std::atomic<bool> stopping_{false};
  std::atomic<int> followers_{0};

  // These belong to the thread that holds the engine.
  std::vector<std::function<void()>> mail_;
  Clock::time_point last_move_;
  Clock::time_point next_tick_;
  Clock::time_point last_polled_;

  std::thread thread_;
};

}  // namespace accl::runtime
