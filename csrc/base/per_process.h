#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>

namespace accl {

// This process's own Value. It is never destroyed, since threads use it while the process exits. A
// forked child starts a new one, and so inherits neither the contents nor a locked mutex.
template <typename Value>
Value& per_process() {
  struct Owned {
    pid_t process = getpid();
    Value value;
  };
  static std::atomic<Owned*> current;
  Owned* seen = current;
  while (seen == nullptr || seen->process != getpid()) {
    auto made = std::make_unique<Owned>();
    if (current.compare_exchange_strong(seen, made.get())) seen = made.release();
  }
  return seen->value;
}

}  // namespace accl
