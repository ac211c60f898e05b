#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <list>
#include <memory>

#include "runtime/core/group_status.h"
#include "runtime/core/p2p_queue.h"

namespace accl::runtime {

struct CallHistory {
  std::uint64_t number = 0;  // Of the last collective begun. The first is 1.
  Signature signature;
  bool was_single_slice = false;  // On every rank, in the small slots.
};

// A wait for all the calls before it: synchronize(), or with `closing`, close().
struct Drain {
  std::shared_ptr<Completion> completion;
  std::optional<CloseOptions> closing;
  Clock::time_point started = Clock::now();
  std::exception_ptr error;
};

inline bool is_rejected(const Operation& operation) {
  return operation.call() != nullptr && operation.call()->signature.rejected != 0;
}

// A group's pending calls. Host collectives run one after another, and host transfers all at once.
// A CUDA call runs when its stream reaches it. Only the engine uses it.
class CallQueue {
 public:
  using Visitor = std::function<bool(Operation&)>;  // Returns whether to go on.

  // Keeps CUDA calls until their streams reach them.
  class Enqueued {
   public:
    virtual ~Enqueued() = default;
    virtual bool may_start(const CallQueue& calls) const = 0;
    virtual bool is_unfinished(const CallQueue& calls) const = 0;
    // Shows the uncaptured calls that have not begun, as operations that are never run.
    virtual void for_each_queued(const CallQueue& calls, const Visitor& visit) const = 0;
  };

  CallQueue(GroupStatus& status, const Enqueued& enqueued) : status_(status), enqueued_(enqueued) {}

  void submit(std::unique_ptr<Operation> operation);
  // Its owner keeps it until it has finished, or the group has failed.
  void run_on_device(Operation& operation) { on_device_.push_back(&operation); }
  // Calls `step` on each running call that may have news. Returns whether anything moved.
  template <typename Step>
  bool advance(const Step& step);
  // Ends the calls with the group's error.
  void fail_all();

  // The collective that began last, if it is unfinished.
  Operation* running(MemoryType memory) const {
    if (memory == MemoryType::kDevice) {
      const auto found = std::find_if(on_device_.rbegin(), on_device_.rend(),
                                      [](const Operation* one) { return one->call() != nullptr; });
      return found == on_device_.rend() ? nullptr : *found;
    }
    return collectives_.empty() ? nullptr : collectives_.front().get();
  }
  void for_each_running(const std::function<void(Operation&)>& visit) const;
  // The calls that wait for their turn, or for their stream.
  void for_each_queued(const Visitor& visit) const;
  // Whether a collective may begin without any new call from the program.
  bool expects_calls(MemoryType memory) const;
  bool is_busy() const { return !collectives_.empty() || !transfers_.empty() || !drains_.empty(); }
  // Whether a host collective or a CUDA call is unfinished.
  bool has_ordered_calls() const { return !collectives_.empty() || enqueued_.is_unfinished(*this); }
  // Whether anything waits for the operation. Until then a host transfer cannot be late.
  bool is_awaited(const Operation& operation) const;
  P2pQueue::Progress take_transfer_progress() { return transfers_.take_progress(); }

  CallHistory& history(MemoryType memory) { return history_[static_cast<std::size_t>(memory)]; }
  const CallHistory& history(MemoryType memory) const {
    return history_[static_cast<std::size_t>(memory)];
  }
  // Rejected calls that this rank has made, and those that all ranks turned out to have rejected.
  std::uint32_t rejections() const { return rejections_; }
  std::uint32_t settled_rejections() const { return settled_rejections_; }

  void add_drain(Drain drain);
  // Null if there is none.
  Drain* first_drain() { return drains_.empty() ? nullptr : &drains_.front(); }
  bool holds_up(const Drain& drain) const;
  void pop_drain() { drains_.pop_front(); }
  // Whether this rank will make no more calls, though it has yet to leave.
  bool is_closing() const;

 private:
  GroupStatus& status_;
  const Enqueued& enqueued_;
  std::deque<std::unique_ptr<Operation>> collectives_;
  P2pQueue transfers_;
  std::vector<Operation*> on_device_;
  std::list<Drain> drains_;
  std::array<CallHistory, kMemoryTypes> history_;
  std::uint32_t rejections_ = 0;
  std::uint32_t settled_rejections_ = 0;
};

template <typename Step>
bool CallQueue::advance(const Step& step) {
  bool moved = false;
  while (!collectives_.empty()) {
    moved |= step(*collectives_.front());
    if (!collectives_.front()->finished) break;
    if (is_rejected(*collectives_.front())) ++settled_rejections_;
    collectives_.pop_front();
  }
  if (transfers_.is_ready()) moved |= transfers_.advance(step);
  for (Operation* operation : on_device_) moved |= step(*operation);
  if (moved) std::erase_if(on_device_, [](const Operation* one) { return one->finished; });
  return moved;
}

}  // namespace accl::runtime
