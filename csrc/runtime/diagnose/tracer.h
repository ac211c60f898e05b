#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "plan/plan.h"
#include "runtime/core/operation.h"
#include "runtime/diagnose/trace_file.h"
#include "runtime/exec/context.h"

namespace accl::runtime {

// Turns what the engine sees of a group's calls into the spans of a trace. A stage that the GPU or
// the network runs ends when the engine notices, so tracing puts nothing on a stream.
class Tracer final : public StepObserver {
 public:
  Tracer(TraceFile& file, const ExecContext& context, std::uint64_t key);

  void add_call(const RecordedCall& call);

  // Around each pass over a collective.
  void before_pass(MemoryType memory);
  void after_pass(const Operation& operation, bool moved);

  void admitted(MemoryType memory, std::uint32_t slice) override;
  void ran(const Call& call, const plan::Step& step, std::uint32_t slice, std::size_t bytes,
           Ticks tried, const transport::Request* message) override;
  void watch_sends(MemoryType memory) override;

  // After each pass over a CUDA call that is running.
  void watch_pipe(const Operation& operation);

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
  // The slices that pass between two sync flags, one after another.
  struct Passage {
    std::uint32_t passed = 0;
    std::deque<Ticks> opened;  // For each that may pass but has not.
    Ticks free_since = 0;
  };

  TraceSpan span(Track track, const char* stage, std::uint32_t slice, Ticks from, Ticks to) const;
  void add_step(MemoryType memory, TraceSpan span, int peer, std::size_t bytes);
  void end_agreeing(MemoryType memory, Ticks now);
  void watch(const Operation& operation, Track track, std::uint32_t opened, std::uint32_t passed);

  TraceFile& file_;
  const ExecContext& context_;
  std::shared_ptr<const TracedGroup> traced_;
  std::array<Run, kMemoryTypes> runs_;
  std::map<const cuda::SlicePipe*, std::array<Passage, 2>> passages_;  // Out, and in.
};

}  // namespace accl::runtime
