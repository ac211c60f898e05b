#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <vector>

#include "accl/work.h"

namespace accl::torch_adapter {

// For Config::interrupt: lets Ctrl-C end a wait, and runs no signal handler. Call it under the GIL.
std::function<void()> ctrl_c_check();

// Lets Ctrl-C end a wait for a future. That wait is torch's own, and ends only when the future
// completes. So a thread of ours hears the signal too, and aborts the calls if they go on.
class Interruptible {
 public:
  explicit Interruptible(std::vector<Work> works);
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

  // What reaches Python as KeyboardInterrupt, if Ctrl-C has ended the calls. Otherwise null.
  std::exception_ptr error() const;

 private:
  friend class CtrlCWatch;

  const std::vector<Work> works_;
  int presses_ = 0;  // Guarded by the watch's mutex.
  std::atomic<bool> interrupted_ = false;
};

}  // namespace accl::torch_adapter
