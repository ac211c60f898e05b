#include "runtime/diagnose/record.h"

#include <algorithm>

#include "base/error.h"

namespace accl::runtime {

static_assert(sizeof(RecordedCall) == 64, "recording a call dirties one cache line");

std::string_view name_of_kind(CallKind kind) {
  if (kind < CallKind::kSend) return name_of(static_cast<Collective>(kind));
  if (kind == CallKind::kSetUp) return "set_up";
  return kind == CallKind::kSend ? "send" : "receive";
}

std::string_view name_of_state(CallState state) {
  constexpr std::array kNames{"queued", "running", "done", "rejected", "failed", "cancelled"};
  return kNames[static_cast<std::size_t>(state)];
}

std::string RecordedCall::describe(std::span<const int> global_ranks) const {
  const char* const prefix = memory == MemoryType::kDevice ? "CUDA " : "";
  if (is_transfer()) {
    return concat(prefix, kind == CallKind::kSend ? "send to " : "receive from ",
                  peer < 0 ? "any rank" : concat("rank ", global_ranks[peer]), " with tag ", tag);
  }
  return number == 0 ? concat(prefix, name_of_kind(kind))
                     : describe_call(signature, memory, number);
}

void CallRecord::add_closed(GroupFacts group) {
  if (closed_.size() == kClosedGroups) closed_.pop_front();
  closed_.push_back(std::move(group));
}

bool CallRecord::is_routine(const RecordedCall& call) const {
  const std::vector<RecordedCall> past = calls();
  for (std::size_t index = 1; index < past.size(); ++index) {
    const RecordedCall& one = past[index];
    if (one.state == CallState::kDone && one.group == call.group && one.site == call.site &&
        one.signature == call.signature && past[index - 1].site == past.back().site) {
      return true;
    }
  }
  return false;
}

std::vector<RecordedCall> CallRecord::calls(std::uint64_t skipped) const {
  std::vector<RecordedCall> all;
  const std::uint64_t oldest = count_ - std::min<std::uint64_t>(count_, kCalls);
  for (std::uint64_t index = std::max(oldest, skipped); index < count_; ++index) {
    all.push_back(ring_[index % kCalls]);
  }
  return all;
}

}  // namespace accl::runtime
