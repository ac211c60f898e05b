#include "runtime/core/completion.h"

#include <utility>

#include "accl/work.h"
#include "runtime/core/group_status.h"

namespace accl {
namespace runtime {

Completion::Completion(GroupStatus& status) : status_(status.share(status)) {}

void Completion::finish(GroupStatus& status, const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  if (done_) return;
  error_ = error;
  done_ = true;
  const auto callbacks = std::move(callbacks_);
  lock.unlock();
  status.engine().notify();
  if (error && !callbacks.empty()) status.show_error();
  for (const auto& callback : callbacks) callback(error);
}

std::exception_ptr Completion::show_error() const {
  if (!failed()) return nullptr;
  if (const std::shared_ptr<GroupStatus> status = status_.lock()) status->show_error();
  return error_;
}

bool Completion::wait(std::optional<std::chrono::milliseconds> limit) {
  if (done_) return true;
  // A group finishes all its calls before it goes.
  const std::shared_ptr<GroupStatus> status = status_.lock();
  if (!status) return done_;
  ++waiters_;
  status->wait(done_, limit);  // If it throws, the group has failed, and the count is moot.
  --waiters_;
  return done_;
}

void Completion::then(std::function<void(std::exception_ptr)> callback, bool waits) {
  std::unique_lock lock(mutex_);
  if (!done_) {
    if (waits) ++waiters_;
    callbacks_.push_back(std::move(callback));
    return;
  }
  lock.unlock();
  callback(show_error());
}

}  // namespace runtime

Work::Work(std::shared_ptr<runtime::Completion> completion) : completion_(std::move(completion)) {}

bool Work::done() const { return !completion_ || completion_->done(); }

bool Work::failed() const { return completion_ && completion_->failed(); }
std::exception_ptr Work::error() const { return completion_ ? completion_->show_error() : nullptr; }

int Work::source() const { return completion_ ? completion_->source.load() : -1; }

void Work::wait() const {
  if (completion_) completion_->wait();
  if (error()) std::rethrow_exception(error());
}

bool Work::wait_for(std::chrono::milliseconds limit) const {
  if (completion_ && !completion_->wait(limit)) return false;
  wait();
  return true;
}

void Work::then(std::function<void(std::exception_ptr)> callback, bool waits) const {
  if (completion_) {
    completion_->then(std::move(callback), waits);
  } else {
    callback(nullptr);
  }
}

}  // namespace accl
