#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>

#include "accl/export.h"

namespace accl {

namespace runtime {
class Completion;
}

// A call that may still be running. Copies share it; dropping every copy does not cancel it, so
// its buffers must outlive it regardless. All methods may be called from any thread.
//
// A CUDA call completes once its stream has written the output, or as soon as it fails. One that
// was captured in a graph is complete from the start: replays report through Communicator::error.
class ACCL_API Work {
 public:
  Work() = default;  // Already complete.
  explicit Work(std::shared_ptr<runtime::Completion> completion);

  bool done() const;
  // Whether error() would give one. Unlike that, it does not count as having seen the error.
  bool failed() const;
  // Blocks until the call completes, and throws its error. A host transfer can time out only while
  // something waits for it.
  void wait() const;
  // As wait(), but returns false after `limit`, leaving the call running.
  bool wait_for(std::chrono::milliseconds limit) const;
  // Null while the call runs, and after it has succeeded.
  std::exception_ptr error() const;
  // The rank whose message a completed host receive took; otherwise -1.
  int source() const;

  // Runs `callback` with error() on completion: here if done(), otherwise on the thread that is
  // moving data. It must not block, throw, call CUDA or ACCL, or own the last reference to a
  // Communicator: hand such work to another thread. It counts as a wait, unless `waits` is false.
  void then(std::function<void(std::exception_ptr)> callback, bool waits = true) const;

 private:
  std::shared_ptr<runtime::Completion> completion_;
};

}  // namespace accl
