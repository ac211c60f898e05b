#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "accl/monitor.h"
#include "runtime/core/operation.h"
#include "runtime/diagnose/record.h"
#include "runtime/diagnose/tracer.h"

namespace accl::runtime {

class Monitor;

// Watches one group's calls, for the record, the statistics and the trace. Only the engine uses it.
class FlightRecorder {
 public:
  FlightRecorder(ExecContext& context, Monitor& monitor);

  // Once the group knows its ranks.
  void open();
  // Both come before the group drops its unfinished calls.
  void fail(const Error& error);
  void close(const std::string& failure);

  // Advances the operation, and returns whether anything moved.
  bool advance(Operation& operation);
  // For the few microseconds in which a caller spins on its own call, when no wait is timed.
  void begin(Operation& operation);
  void end(const Operation& operation) { enter(operation, CallState::kDone); }

  GroupFacts facts(bool lists_members = true) const;
  // Running calls, and the first few of those that are queued.
  std::vector<RecordedCall> unfinished() const;
  // For a running collective: see CallRecord::is_routine.
  bool is_routine(const Operation& operation) const;
  // Moves what has been counted to the stats table.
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

  ExecContext& context_;
  const Membership& members_;
  Monitor& monitor_;
  CallRecord& record_;
  std::uint32_t serial_ = 0;
  std::uint64_t key_ = 0;
  std::string counted_as_;
  std::optional<GroupFailure> failure_;
  bool has_ended_ = false;

  std::array<std::array<Counts, kCallKindCount>, kMemoryTypes> counts_;
  // By rank.
  std::vector<std::int64_t> transfer_waits_;

  std::unique_ptr<Tracer> tracer_;
};

}  // namespace accl::runtime
