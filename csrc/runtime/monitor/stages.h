#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "plan/plan.h"
#include "runtime/monitor/trace_file.h"
#include "runtime/operation.h"

namespace accl::runtime {

class Group;

// Turns what the driver sees of a group's calls into the spans of a trace. A stage that the GPU or
// the network runs ends when the driver notices, so tracing puts nothing on a stream.
class Stages {
 public:
  Stages(TraceFile& file, const Group& group, std::uint64_t key);

  void add_call(const RecordedCall& call);

  // Around each pass over a collective.
  void before_pass(Lane lane);
  void after_pass(const Operation& operation, bool moved);

  // For an executor, which runs one slice's steps in order.
  void admitted(Lane lane, std::uint32_t slice);
  // A step that was tried at `tried` has run. `message` is a send's or a receive's.
  void ran(const Call& call, const plan::Step& step, std::uint32_t slice, std::size_t bytes,
           Ticks tried, const transport::Request* message);
  // Before any of the messages is reused.
  void watch_sends(Lane lane);

  // After each pass over the CUDA call that is running.
  void watch_gates(const Operation& operation);

 private:
  struct Send {
    const transport::Request* message;
    int peer;
    TraceSpan span;
  };
  struct Run {
    // For each slice in flight, since when it has been free to take its next step.
    std::array<Ticks, 64> ready{};
    std::vector<Send> sends;
    Ticks pass_began = 0;
    Ticks agreeing_since = 0;
    int awaited = -1;
  };
  // The slices that pass between two gates, one after another.
  struct Passage {
    std::uint32_t passed = 0;
    std::deque<Ticks> opened;  // For each that may pass but has not.
    Ticks free_since = 0;
  };

  TraceSpan span(Track track, const char* stage, std::uint32_t slice, Ticks from, Ticks to) const;
  void add_step(Lane lane, TraceSpan span, int peer, std::size_t bytes);
  void end_agreeing(Lane lane, Ticks now);
  void watch(const Operation& operation, Track track, std::uint32_t opened, std::uint32_t passed);

  TraceFile& file_;
  const Group& group_;
  std::shared_ptr<const TracedGroup> traced_;
  std::array<Run, kLaneCount> runs_;
  Passage out_;
  Passage in_;
};

}  // namespace accl::runtime
