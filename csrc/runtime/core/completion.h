#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "accl/work.h"

namespace accl::runtime {

class GroupStatus;
class Operation;

// The outcome of one call, which its Work and its operation share.
class Completion {
 public:
  explicit Completion(GroupStatus& status);

  // For the engine. Only the first call counts.
  void finish(GroupStatus& status, const std::exception_ptr& error = nullptr);

  bool done() const { return done_; }
  bool failed() const { return done_ && error_; }
  // For the program, which then knows of the group's failure.
  std::exception_ptr show_error() const;
  bool is_awaited() const { return waiters_ != 0; }
  // Returns whether it is done. Throws only what Config::interrupt throws.
  bool wait(std::optional<std::chrono::milliseconds> limit = {});
  void then(std::function<void(std::exception_ptr)> callback, bool waits);
  // Waits for the first of several, at least one.
  static void wait_any(std::span<Completion* const> all,
                       std::optional<std::chrono::milliseconds> limit);
  bool cancel();

  std::atomic<int> source{-1};
  // The engine writes these before it finishes the call.
  std::unique_ptr<Message> message;
  bool is_cancelled = false;
  Operation* transfer = nullptr;  // A host transfer's, which lives until this is done.

 private:
  class Watcher;

  std::weak_ptr<GroupStatus> status_;
  std::atomic<bool> done_{false};
  std::atomic<int> waiters_{0};
  std::exception_ptr error_;
  std::mutex mutex_;
  std::vector<std::function<void(std::exception_ptr)>> callbacks_;
  std::vector<Watcher*> watchers_;
};

}  // namespace accl::runtime
