#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "accl/communicator.h"
#include "base/numbers.h"
#include "runtime/core/call.h"
#include "runtime/core/completion.h"
#include "runtime/core/stall.h"

namespace accl::cuda {
class SlicePipe;
}

namespace accl::transport {
struct Request;
}

namespace accl::runtime {

// What an operation that cannot move is waiting for.
struct Awaited {
  int rank = -1;                                // None, if it is the GPU.
  const transport::Request* message = nullptr;  // Set if it is a receive.
  bool is_agreement = false;  // Whether it waits to learn that others have made the call.
};

// A call in progress, as the engine sees it. The group drops its requests before it destroys an
// unfinished operation.
class Operation {
 public:
  explicit Operation(std::chrono::milliseconds limit) : timeout(limit) {}
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  // Returns whether anything moved. Throws accl::Error to fail the group.
  virtual bool advance() = 0;
  // The ranks that must do more before it can finish, in any order and perhaps more than once.
  virtual std::vector<int> needed() const = 0;
  // Those of them that have yet to post their side of one of its transfers.
  virtual std::vector<int> unmatched() const { return {}; }
  // As "all_reduce #412".
  virtual std::string describe() const = 0;
  // Null for a transfer.
  virtual const Call* call() const { return nullptr; }
  // Whether closing the group ends it, instead of waiting for it.
  virtual bool is_only_listening() const { return false; }
  virtual Awaited awaited() const = 0;
  // Those of its messages. They show that it is on its way, though it has nothing to do.
  virtual std::size_t pulses() const { return 0; }
  // Empty for a collective.
  virtual std::span<const Transfer> transfers() const { return {}; }
  // Whether one of those is known to be over.
  virtual bool has_done(const Transfer& /*transfer*/) const { return false; }
  // Returns whether it will finish at its next turn, having moved nothing.
  virtual bool cancel() { return false; }

  void restart_clock(Clock::time_point time) {
    still_since = time;
    stall.reset();
  }

  std::uint64_t number = 0;  // Of a collective that has begun.
  bool finished = false;
  std::shared_ptr<Completion> completion;
  const cuda::SlicePipe* pipe = nullptr;  // To the stream of a CUDA call.

  // What the P2pQueue keeps about a host transfer, which calls `on_ready` when it can advance.
  std::uint64_t sequence = 0;
  std::function<void()> on_ready;

  // What the FlightRecorder keeps about it.
  std::uint64_t began = 0;  // In ticks.
  int last_awaited = -1;
  bool replayed = false;
  bool lone_kernel = false;

  // What Watchdog keeps about it.
  std::chrono::milliseconds timeout;
  bool moved = true;
  bool is_new = true;  // No tick has seen it.
  std::size_t pulses_seen = 0;
  Clock::time_point next_ping;
  // Set once ranks are known to disagree about it, or only about its all_to_all counts.
  enum class Dispute : std::uint8_t { kNone, kSignature, kCounts } dispute = Dispute::kNone;
  bool has_raised_dispute = false;
  Clock::time_point still_since;
  std::unique_ptr<Stall> stall;
};

inline bool sends(const Transfer& transfer) {
  return transfer.direction == Transfer::Direction::kSend;
}

}  // namespace accl::runtime
