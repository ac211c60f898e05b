#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "accl/monitor.h"
#include "runtime/monitor/record.h"
#include "runtime/monitor/roll_call.h"
#include "runtime/monitor/stages.h"
#include "runtime/monitor/waits.h"
#include "runtime/operation.h"

namespace accl::runtime {

class Group;
class Monitor;

// Watches one group's calls, for the record, the statistics and the trace. Only the driver uses it.
class Journal {
 public:
  explicit Journal(Group& group);

  // Once the group knows its ranks.
  void open();
  // Both come before the group drops its unfinished calls.
  void fail(const Error& error);
  void close();

  // Advances the operation, and returns whether anything moved.
  bool advance(Operation& operation);
  // For the few microseconds in which a caller spins on its own call, when no wait is timed.
  void begin(Operation& operation);
  void end(const Operation& operation) { enter(operation, CallState::kDone); }

  Waits& waits(Lane lane) { return waits_[static_cast<std::size_t>(lane)]; }
  // Null unless a trace is being written.
  Stages* stages() const { return stages_.get(); }
  RollCall& roll_call() { return roll_call_; }

  const std::string& error() const { return error_; }
  GroupFacts facts() const;
  // Running calls, and the first few of those that are queued.
  std::vector<RecordedCall> unfinished() const;
  // Moves what has been counted to the ledger.
  void post();

 private:
  struct Counts {
    std::uint64_t bytes = 0;
    std::int64_t nanoseconds = 0;
    std::uint64_t failures = 0;
    std::array<std::uint64_t, kLatencyBuckets> latency{};
  };

  void fill(RecordedCall& call, const Operation& operation, CallState state) const;
  void fill(RecordedCall& call, const Operation& operation, const Transfer& transfer,
            CallState state) const;
  void enter(const Operation& operation, CallState state);
  void count(RecordedCall& call, Ticks now);
  void abandon(CallState state);
  void post_peers();

  Group& group_;
  Monitor& monitor_;
  CallRecord& record_;
  std::uint32_t serial_ = 0;
  std::uint64_t key_ = 0;
  std::string counted_as_;
  std::string error_;
  bool has_ended_ = false;

  std::array<std::array<Counts, kCallKindCount>, kLaneCount> counts_;
  // By rank.
  std::vector<int> job_ranks_;
  std::vector<std::int64_t> collective_waits_;
  std::vector<std::int64_t> transfer_waits_;

  std::array<Waits, kLaneCount> waits_;
  std::unique_ptr<Stages> stages_;
  RollCall roll_call_;
};

}  // namespace accl::runtime
