#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "runtime/core/operation.h"
#include "runtime/exec/context.h"

namespace accl::runtime {

// The CPU's side of a CUDA call that has been enqueued, or captured in a graph.
struct DeviceJob {
  std::shared_ptr<ExecContext> context;
  std::function<std::unique_ptr<Operation>(std::size_t part)> start;
  std::size_t parts = 1;  // The calls that its kernel runs, which are followed one after another.
  std::array<std::shared_ptr<const void>, 2> keeps;  // What its plan and its kernels refer to.
  std::uint32_t slices = 1;                          // Zero if it takes no flag, and is logged.
  unsigned stage_blocks = 0;                         // These three are its program's.
  std::uint64_t ring_shift = 0;
  int pipe = 0;
  // The call before it, if its kernel may arrive before that one has ended, or even begun.
  std::uint32_t beside = 0;
  std::shared_ptr<Completion> completion;  // Null if it is captured, and so may run many times.
  std::uint32_t rejections_before = 0;
  bool removed = false;  // Its graph is gone, but a replay has yet to end here.
};

// Starts whichever job a stream announces through the sync flags, and resets them when it has
// ended. It never calls CUDA. Only the engine uses it, but for the first four methods.
class DeviceQueue {
 public:
  explicit DeviceQueue(const cuda::Pipes& pipes)
      : flags_(*pipes[0].flags),
        pipes_{cuda::SlicePipe(pipes[0]), cuda::SlicePipe(pipes[1])},
        log_(flags_) {}

  // Comes before the job is sent to the engine.
  void expect(const DeviceJob& job);
  // Whether it has no job, and expects none.
  bool empty() const { return count_ == 0; }
  // Whether a graph holds one, or a replay has yet to end here.
  bool has_captured() const { return captured_ != 0; }
  // Whether no stream of this process is known to hold a call.
  static bool is_process_idle();

  void add(std::uint32_t call, DeviceJob job);
  // For a captured call whose graph is gone.
  void remove(std::uint32_t call);
  // Ends the group's jobs with its error. Their streams are released as they arrive.
  void fail(const CallQueue& calls);
  bool advance();

  // Whether any of its jobs has ended with an error.
  bool has_lost_calls() const { return has_lost_calls_; }
  // Whether the running call has long waited for another rank, which will wake this one.
  bool awaits_rank() const;
  // Whether it has a job of the group with these calls.
  bool holds(const CallQueue& calls) const;
  bool may_start(const CallQueue& calls) const;
  bool is_unfinished(const CallQueue& calls) const;
  void for_each_queued(const CallQueue& calls, const CallQueue::Visitor& visit) const;

 private:
  static bool must_wait(const DeviceJob& job);
  void end_with_error(const DeviceJob& job);
  void erase(std::uint32_t call);
  std::uint32_t next_announced() const;
  bool is_announced(std::uint32_t call) const;
  bool open(const DeviceJob& job);
  void run(Operation& operation, const DeviceJob& job);
  bool begin(DeviceJob& job);
  bool begin_follower();
  bool blocks_stream(const DeviceJob& job) const;
  void watch_held(const ExecContext& context);
  bool release(const DeviceJob& job);
  void reset();

  cuda::SyncFlags& flags_;
  std::array<cuda::SlicePipe, 2> pipes_;
  cuda::KernelLog log_;
  std::map<std::uint32_t, DeviceJob> jobs_;
  std::uint32_t current_ = 0;
  std::size_t part_ = 0;
  std::unique_ptr<Operation> operation_;  // The current job's, unless its group has failed.
  std::uint32_t next_ = 0;                // The job beside that one, once it has begun too.
  std::unique_ptr<Operation> follower_;   // Its operation, from when its kernel arrives.
  bool has_lost_calls_ = false;
  struct Hold {
    Clock::time_point since;
    bool has_warned = false;
    bool has_run_out = false;
  };
  std::optional<Hold> hold_;
  std::atomic<std::size_t> count_{0};
  std::atomic<std::size_t> captured_{0};
};

}  // namespace accl::runtime
