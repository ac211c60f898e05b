#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "accl/error.h"
#include "accl/types.h"
#include "runtime/core/call.h"
#include "runtime/core/ticks.h"

namespace accl::runtime {

// The collectives keep their numbers.
enum class CallKind : std::uint8_t { kSend = kCollectiveCount, kReceive, kSetUp };
inline constexpr std::size_t kCallKindCount = static_cast<std::size_t>(CallKind::kSetUp) + 1;

enum class CallState : std::uint8_t { kQueued, kRunning, kDone, kRejected, kFailed, kCancelled };

std::string_view name_of_kind(CallKind kind);
std::string_view name_of_state(CallState state);

// A collective, a send or a receive.
struct RecordedCall {
  Ticks began = 0;                // Zero while it is queued.
  Ticks ended = 0;                // Zero until it has.
  Signature signature;            // Of a transfer, only the count and the type.
  std::uint64_t number : 40 = 0;  // Zero for a transfer, and while it is queued.
  std::uint64_t order : 24 = 0;   // The low bits of CallOrigin::order.
  std::uint64_t bytes = 0;
  std::uint32_t group = 0;  // GroupFacts::serial.
  std::int32_t tag = 0;
  // A transfer's peer, or the rank that an unfinished collective was last waiting for.
  std::int16_t peer = -1;
  CallSite site = CallSite::kUnknown;
  CallKind kind = CallKind::kSetUp;
  MemoryType memory = MemoryType::kHost;
  CallState state = CallState::kQueued;
  bool replayed : 1 = false;
  bool lone_kernel : 1 = false;
  bool is_unawaited : 1 = false;  // A host transfer that held up no thread.

  bool is_transfer() const { return kind == CallKind::kSend || kind == CallKind::kReceive; }
  // As "all_reduce #412", or "CUDA send to rank 3 with tag 7".
  std::string describe(std::span<const int> global_ranks) const;
};

struct GroupFailure {
  ErrorCode code = ErrorCode::kInternal;
  std::string text;
  Ticks time = 0;
  std::vector<int> culprits;  // Global ranks, which may be outside the group.
};

// What a dump says of a group.
struct GroupFacts {
  std::uint32_t serial = 0;  // Among the worker's groups.
  std::uint64_t key = 0;     // The same on all its ranks, and in no other group of any job.
  std::string name;
  int rank = 0;
  int size = 0;  // Zero until all ranks have joined.
  bool closed = false;
  std::array<std::uint64_t, kMemoryTypes> begun{};
  std::optional<GroupFailure> failure;
  std::string left_after;  // The program's own error, if it closed the group after one.
  std::vector<int> global_ranks;
  std::vector<int> dead;  // The global ranks that this one has seen die.
  std::string verdict;
  std::vector<std::pair<std::string, std::uint32_t>> members;  // Hosts and pids, or empty.
};

// One rank's last calls that have ended, in a ring. A running call is not in it, so it cannot be
// pushed out by other groups' calls, however long it hangs.
class CallRecord {
 public:
  static constexpr std::size_t kCalls = 1024;
  static constexpr std::size_t kClosedGroups = 64;

  RecordedCall& append() {
    // The ring outgrows the nearest cache, and the next fence would wait for the missed store.
    __builtin_prefetch(&ring_[(count_ + 1) % kCalls], 1);
    return ring_[count_++ % kCalls];
  }
  void add_closed(GroupFacts group);

  std::uint64_t count() const { return count_; }
  // Oldest first, leaving out the first `skipped` that have ever ended.
  std::vector<RecordedCall> calls(std::uint64_t skipped = 0) const;
  // Whether a call like this one has succeeded before, right after one like the latest.
  bool is_routine(const RecordedCall& call) const;
  const std::deque<GroupFacts>& closed_groups() const { return closed_; }

 private:
  std::uint64_t count_ = 0;
  std::deque<GroupFacts> closed_;
  alignas(64) std::array<RecordedCall, kCalls> ring_;
};

}  // namespace accl::runtime
