#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "runtime/core/operation.h"
#include "runtime/exec/agreement.h"
#include "runtime/exec/layout.h"

namespace accl::runtime {

// Runs a collective: its plan once for each slice, with several slices in flight.
//
// Slices pass every step in order, so one count for each signal says how far a rank has come. A
// slice takes its slot once every rank of the host has retired the slice that had it before.
//
// A CUDA call may begin while its leader, the call before it, has its last slices in flight. Its
// own then follow those through the slots and the signals, and reach its stream only after them.
class Executor final : public Operation {
 public:
  // `threads` may be null.
  Executor(ExecContext& context, Call&& call, ThreadPool* threads = nullptr);
  ~Executor() override;

  bool advance() override;
  std::vector<int> needed() const override;
  Awaited awaited() const override;
  std::size_t pulses() const override;
  std::string describe() const override;
  const Call* call() const override { return &call_; }

  // Whether that call may begin now, with this one as its leader.
  bool may_lead(const Call& next) const;
  // Null once the leader has finished.
  void follow(const Executor* leader) { leader_ = leader; }

 private:
  struct Flight {
    std::size_t step = 0;
    std::vector<transport::Request> requests;  // In the order of the plan's network steps.
    std::size_t next_request = 0;
  };

  void begin();
  bool advance_slices(bool progressed);
  bool choose_layout();
  bool can_admit() const;
  bool has_freed(std::uint32_t slot) const;
  bool has_signalled(int channel) const;
  void free_for_stream(std::uint32_t slice);
  void admit();
  bool run_steps(std::uint32_t slice, bool may_compute);
  bool send_packets() const;
  bool run(const plan::Step& step, std::uint32_t slice, Flight& flight);
  bool run_traced(const plan::Step& step, std::uint32_t slice, Flight& flight);
  bool release_to_stream();
  bool retire();
  bool can_finish() const;
  bool host_has_retired(std::uint64_t call, std::uint32_t slices) const;
  bool slots_are_sound() const;
  Flight& flight_of(std::uint32_t slice) { return flights_[slice % layout_->slicing().depth]; }

  ExecContext& context_;
  Call call_;
  ThreadPool* threads_;
  bool on_device_;
  const Executor* leader_ = nullptr;
  WaitTimer* waits_ = nullptr;
  StepObserver* observer_ = nullptr;
  bool follows_single_slice_ = false;
  bool holds_pool_ = false;
  std::optional<Agreement> agreement_;
  std::optional<Layout> layout_;
  std::span<Flight> flights_;
  Flight lone_flight_;  // Spares a short call an allocation.
  std::vector<Flight> several_flights_;
  std::uint32_t admitted_ = 0;
  std::uint32_t retired_ = 0;
};

}  // namespace accl::runtime
