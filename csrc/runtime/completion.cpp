#include "runtime/completion.h"

#include <utility>

#include "accl/work.h"
#include "runtime/endpoint.h"
#include "runtime/group.h"

namespace accl {
namespace runtime {

void Completion::finish(Group& group, const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  if (done_) return;
  error_ = error;
  done_ = true;
  const auto callbacks = std::move(callbacks_);
  lock.unlock();
  group.endpoint().engine().notify();
  for (const auto& callback : callbacks) callback(error);
}

bool Completion::wait(std::optional<std::chrono::milliseconds> limit) {
  if (done_) return true;
  // A group finishes all its calls before it goes.
  const std::shared_ptr<Group> group = group_.lock();
  if (group) group->wait(done_, limit);
  return done_;
}

void Completion::then(std::function<void(std::exception_ptr)> callback) {
  std::unique_lock lock(mutex_);
  if (!done_) {
    callbacks_.push_back(std::move(callback));
    return;
  }
  lock.unlock();
  callback(error_);
}

}  // namespace runtime

Work::Work(std::shared_ptr<runtime::Completion> completion) : completion_(std::move(completion)) {}

bool Work::done() const { return !completion_ || completion_->done(); }

std::exception_ptr Work::error() const { return completion_ ? completion_->error() : nullptr; }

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

void Work::then(std::function<void(std::exception_ptr)> callback) const {
  if (completion_) {
    completion_->then(std::move(callback));
  } else {
    callback(nullptr);
  }
}

}  // namespace accl
