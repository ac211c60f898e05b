#include "runtime/exec/wait_timer.h"

#include <algorithm>
#include <utility>

namespace accl::runtime {
namespace {

constexpr int kWaitBits = 50;
constexpr std::uint64_t kWaitMask = (std::uint64_t{1} << kWaitBits) - 1;
// In nanoseconds. A shorter wait is not worth a write to a line that the neighbours read.
constexpr std::int64_t kWorthPassingOn = 20'000;

int culprit_in(std::uint64_t blame) { return static_cast<int>(blame >> kWaitBits); }
std::int64_t wait_in(std::uint64_t blame) { return static_cast<std::int64_t>(blame & kWaitMask); }

}  // namespace

void WaitTimer::catch_up() {
  const Ticks now = read_ticks();
  owed_ += nanoseconds_between(std::exchange(since_, now), now);
  if (awaited_.message != nullptr) heard_ = awaited_.message->sent_label[0];
}

void WaitTimer::stalled(const Awaited& awaited) {
  // Of several ranks that are awaited together, the last to come has cost the whole wait.
  const bool together = awaited.message != nullptr ? awaited_.message != nullptr : since_ != 0;
  if (!together || awaited.rank < 0) settle();
  awaited_ = awaited;
  heard_ = 0;
  if (awaited.rank < 0) {
    since_ = 0;
  } else if (since_ == 0) {
    since_ = read_ticks();
  }
}

void WaitTimer::charge() {
  std::int64_t rest = std::exchange(owed_, 0);
  const std::uint64_t number = calls_.history(memory_).number;
  if (rest >= kWorthPassingOn && members_.is_local(awaited_.rank)) {
    const CallHeader& header = segment_.flags(awaited_.rank, memory_).headers[number % 2];
    if (header.call.load(std::memory_order_acquire) == number) {
      heard_ = header.blame.load(std::memory_order_relaxed);
    }
  }
  if (const int third = culprit_in(heard_); third != members_.rank() && third < members_.size()) {
    // What this rank has already sat through explains no further wait.
    const std::int64_t known = culprit_in(worst_) == third ? wait_in(worst_) : 0;
    const std::int64_t explained = std::clamp<std::int64_t>(wait_in(heard_) - known, 0, rest);
    charge(third, explained);
    rest -= explained;
  }
  charge(awaited_.rank, rest);
  if (wait_in(worst_) >= kWorthPassingOn) {
    segment_.flags(members_.rank(), memory_)
        .headers[number % 2]
        .blame.store(worst_, std::memory_order_relaxed);
  }
}

void WaitTimer::charge(int rank, std::int64_t nanoseconds) {
  charged_[rank] += nanoseconds;
  if (rank == culprit_in(worst_)) nanoseconds += wait_in(worst_);
  if (nanoseconds > wait_in(worst_)) {
    worst_ = (static_cast<std::uint64_t>(rank) << kWaitBits) |
             std::min(static_cast<std::uint64_t>(nanoseconds), kWaitMask);
  }
}

}  // namespace accl::runtime
