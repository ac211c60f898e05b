#pragma once

// The library exports what cuda.h declares, and so under the names that the real driver has.
#pragma GCC visibility push(default)
#include <cuda.h>

// Makes the calling thread's next call of `function`, such as "cuLaunchKernel", return `result`.
extern "C" void simFailNextCall(const char* function, CUresult result);
#pragma GCC visibility pop

#include <functional>
#include <mutex>

// What every entry point of the simulated driver shares.
namespace sim {

// Guards all of the driver's state. Threads get it in turn, or the scheduler would starve them.
class Lock {
 public:
  void lock() {
    const std::scoped_lock first_in_line(line_);
    state_.lock();
  }
  void unlock() { state_.unlock(); }

 private:
  std::mutex line_;
  std::mutex state_;
};

Lock& driver_lock();

// Ends the current entry point with `result`.
inline void refuse_if(bool condition, CUresult result) {
  // NOLINTNEXTLINE(bugprone-std-exception-baseclass,misc-throw-by-value-catch-by-reference)
  if (condition) throw result;
}

// Runs an entry point's `body` under the lock.
CUresult entry(const char* function, const std::function<void()>& body);

}  // namespace sim
