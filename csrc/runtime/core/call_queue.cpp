#include "runtime/core/call_queue.h"

#include <algorithm>
#include <utility>

namespace accl::runtime {
namespace {

std::atomic<bool> is_exiting;

}  // namespace

void CallQueue::submit(std::unique_ptr<Operation> operation) {
  if (status_.failed()) {
    if (!operation->is_only_listening()) status_.note_lost_call(MemoryType::kHost);
    operation->completion->finish(status_, status_.error());
  } else if (operation->call() == nullptr) {
    transfers_.add(std::move(operation));
  } else {
    if (is_rejected(*operation)) ++rejections_;
    collectives_.push_back(std::move(operation));
  }
}

void CallQueue::fail_all() {
  const auto end = [&](const Operation& operation) {
    if (!operation.is_only_listening() && !is_rejected(operation)) {
      status_.note_lost_call(MemoryType::kHost);
    }
    operation.completion->finish(status_, status_.error());
  };
  for (const auto& collective : std::exchange(collectives_, {})) end(*collective);
  transfers_.for_each(end);
  transfers_.clear();
  on_device_.clear();
}

void CallQueue::for_each_running(const std::function<void(Operation&)>& visit) const {
  if (!collectives_.empty()) visit(*collectives_.front());
  for (Operation* operation : on_device_) visit(*operation);
  transfers_.for_each(visit);
}

void CallQueue::for_each_queued(const Visitor& visit) const {
  for (std::size_t place = 1; place < collectives_.size(); ++place) {
    if (!visit(*collectives_[place])) break;
  }
  enqueued_.for_each_queued(*this, visit);
}

bool CallQueue::expects_calls(MemoryType memory) const {
  return memory == MemoryType::kHost ? !collectives_.empty() : enqueued_.may_start(*this);
}

// A drain waits for all transfers, but the oldest stands for them.
bool CallQueue::is_awaited(const Operation& operation) const {
  return operation.sequence == 0 || operation.completion->is_awaited() ||
         (!drains_.empty() && &operation == transfers_.oldest(drains_.front().closing.has_value()));
}

void CallQueue::add_drain(Drain drain) {
  if (drain.closing && drain.closing->occasion == CloseOptions::Occasion::kExit) is_exiting = true;
  drains_.push_back(std::move(drain));
}

bool CallQueue::holds_up(const Drain& drain) const {
  return !status_.failed() &&
         (has_ordered_calls() || transfers_.oldest(drain.closing.has_value()) != nullptr);
}

bool CallQueue::is_closing() const {
  return is_exiting ||
         std::ranges::any_of(drains_, [](const Drain& drain) { return drain.closing.has_value(); });
}

}  // namespace accl::runtime
