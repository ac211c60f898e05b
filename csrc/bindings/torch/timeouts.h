#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <vector>

#include "accl/work.h"

namespace accl::torch_adapter {

// The timeout of each of a group's calls. Any thread may use it.
class Timeouts {
 public:
  using Duration = std::chrono::milliseconds;

  explicit Timeouts(Duration timeout) : timeout_(timeout) {}

  void set(Duration timeout) { timeout_ = timeout; }
  // Adds to the timeout of later calls, until the first of them has completed.
  void extend(Duration extra);

  // For a call that is about to be made, which may have `requested` a timeout of its own.
  Duration for_call(Duration requested);
  void note_call(const Work& work);

 private:
  struct Extension {
    Duration extra;
    bool is_taken = false;  // By a call that may not have been noted yet.
    std::optional<Work> first = std::nullopt;
  };

  std::atomic<Duration> timeout_;
  std::atomic<bool> is_extended_ = false;
  std::mutex mutex_;
  std::vector<Extension> extensions_;
};

}  // namespace accl::torch_adapter
