#include "runtime/core/completion.h"

#include <algorithm>
#include <utility>

#include "runtime/core/group_status.h"
#include "runtime/core/operation.h"

namespace accl {
namespace runtime {

// A thread that waits in one engine for the first of several calls, which other engines may finish.
class Completion::Watcher {
 public:
  Watcher(std::span<Completion* const> all, std::shared_ptr<ProgressEngine> engine)
      : all_(all), engine_(std::move(engine)) {
    for (Completion* one : all_) {
      const std::scoped_lock lock(one->mutex_);
      one->watchers_.push_back(this);
      if (one->done_) has_news = true;
    }
  }
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;

  ~Watcher() {
    for (Completion* one : all_) {
      const std::scoped_lock lock(one->mutex_);
      std::erase(one->watchers_, this);
      if (is_counted_) --one->waiters_;
    }
  }

  void count_as_waiter() {
    is_counted_ = true;
    for (Completion* one : all_) ++one->waiters_;
  }

  void wake(const ProgressEngine& from) {
    has_news = true;
    if (&from == engine_.get()) return;
    engine_->post([] {});  // It may be asleep in its poller.
    engine_->notify();
  }

  std::atomic<bool> has_news{false};

 private:
  std::span<Completion* const> all_;
  std::shared_ptr<ProgressEngine> engine_;
  bool is_counted_ = false;
};

Completion::Completion(GroupStatus& status) : status_(status.share(status)) {}

void Completion::finish(GroupStatus& status, const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  if (done_) return;
  error_ = error;
  done_ = true;
  for (Watcher* watcher : watchers_) watcher->wake(status.engine());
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

void Completion::wait_any(std::span<Completion* const> all,
                          std::optional<std::chrono::milliseconds> limit) {
  const std::shared_ptr<GroupStatus> status = all.front()->status_.lock();
  const std::shared_ptr<ProgressEngine> engine = status ? status->share_engine() : nullptr;
  if (!engine) return;  // The first is done.
  Watcher watcher(all, engine);
  // A tick that finds a transfer unawaited restarts its clock. Without that, a receive that is
  // passed over in a busy loop of these waits would time out.
  const auto unseen = std::min(3 * ProgressEngine::kTick, limit.value_or(kNoTimeout));
  if (status->wait(watcher.has_news, unseen) || unseen == limit) return;
  watcher.count_as_waiter();
  status->wait(watcher.has_news, limit ? std::optional(*limit - unseen) : std::nullopt);
}

bool Completion::cancel() {
  const std::shared_ptr<GroupStatus> status = status_.lock();
  const std::shared_ptr<ProgressEngine> engine = status ? status->share_engine() : nullptr;
  bool is_ending = false;
  if (engine && !done_) {
    engine->run([&] { is_ending = !done_ && transfer != nullptr && transfer->cancel(); });
  }
  if (is_ending) wait();
  return done_ && is_cancelled;
}

}  // namespace runtime

Work::Work(std::shared_ptr<runtime::Completion> completion) : completion_(std::move(completion)) {}

bool Work::done() const { return !completion_ || completion_->done(); }

bool Work::failed() const { return completion_ && completion_->failed(); }
std::exception_ptr Work::error() const { return completion_ ? completion_->show_error() : nullptr; }

int Work::source() const { return completion_ ? completion_->source.load() : -1; }

std::optional<Message> Work::message() const {
  if (!completion_ || !done() || !completion_->message) return {};
  return *completion_->message;
}

bool Work::cancel() const { return completion_ && completion_->cancel(); }
bool Work::cancelled() const { return completion_ && done() && completion_->is_cancelled; }

std::optional<std::size_t> Work::wait_any(std::span<const Work> works,
                                          std::optional<std::chrono::milliseconds> limit) {
  const auto first_done = [&]() -> std::optional<std::size_t> {
    const auto found = std::ranges::find_if(works, &Work::done);
    return found == works.end() ? std::nullopt : std::optional<std::size_t>(found - works.begin());
  };
  if (const auto found = first_done(); found || works.empty()) return found;
  std::vector<runtime::Completion*> all;
  for (const Work& work : works) all.push_back(work.completion_.get());
  runtime::Completion::wait_any(all, limit);
  return first_done();
}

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
