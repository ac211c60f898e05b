#include "runtime/device/device_queue.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/log.h"
#include "runtime/exec/executor.h"

namespace accl::runtime {
namespace {

// How long a failed call may block its stream before a warning, and before the process ends.
constexpr auto kQuietHold = std::chrono::milliseconds(1000);
constexpr auto kUnseenHold = std::chrono::milliseconds(10'000);
constexpr auto kSeenHold = std::chrono::milliseconds(60'000);
// By then a stream has done all that it can without the rank that is awaited.
constexpr auto kSettled = std::chrono::milliseconds(200);

// Uncaptured calls that have not ended, and replays that have begun.
std::atomic<std::size_t> calls_in_process;

}  // namespace

void DeviceQueue::expect(const DeviceJob& job) {
  ++count_;
  ++(job.completion ? calls_in_process : captured_);
}

bool DeviceQueue::is_process_idle() { return calls_in_process == 0; }

void DeviceQueue::erase(std::uint32_t call) {
  if (!jobs_.at(call).completion) --captured_;
  jobs_.erase(call);
  --count_;
}

void DeviceQueue::add(std::uint32_t call, DeviceJob job) {
  const ExecContext& context = *job.context;
  job.rejections_before = context.calls.rejections();
  if (context.status.failed()) {
    context.status.report_late_cuda_call();
    end_with_error(job);
  }
  jobs_.emplace(call, std::move(job));
}

// A call cannot give the sync flags up without us, so whatever is in the log came before their
// holder.
std::uint32_t DeviceQueue::next_announced() const {
  const std::array holders{pipes_[0].holder(), pipes_[1].holder()};
  if (const std::uint32_t logged = log_.front(); logged != 0) return logged;
  for (const std::uint32_t holder : holders) {
    const auto job = jobs_.find(holder);
    if (job != jobs_.end() && !jobs_.contains(job->second.beside)) return holder;
  }
  return 0;
}

bool DeviceQueue::is_announced(std::uint32_t call) const {
  return log_.contains(call) || call == pipes_[0].holder() || call == pipes_[1].holder();
}

void DeviceQueue::remove(std::uint32_t call) {
  const auto job = jobs_.find(call);
  if (job == jobs_.end()) return;
  job->second.removed = true;
  if (!is_announced(call)) erase(call);
}

void DeviceQueue::end_with_error(const DeviceJob& job) {
  const ExecContext& context = *job.context;
  has_lost_calls_ = true;
  if (job.completion) {
    context.status.note_lost_call(MemoryType::kDevice);
    job.completion->finish(context.status, context.status.error());
  }
  if (context.status.holds_streams()) return;
  // Only a group's own channel runs kernels that read this flag.
  cuda::store_flag(flags_.aborted, 1);
  context.segment.set_health(cuda::kGroupIsGivenUp);
}

void DeviceQueue::fail(const CallQueue& calls) {
  if (operation_ && &jobs_.at(current_).context->calls == &calls) {
    operation_.reset();
    follower_.reset();
  }
  for (const DeviceJob& job : std::views::values(jobs_)) {
    if (&job.context->calls == &calls) end_with_error(job);
  }
}

bool DeviceQueue::awaits_rank() const {
  return operation_ && !operation_->moved && Clock::now() - operation_->still_since > kSettled &&
         operation_->awaited().rank >= 0;
}

bool DeviceQueue::holds(const CallQueue& calls) const {
  return std::ranges::any_of(std::views::values(jobs_),
                             [&](const DeviceJob& job) { return &job.context->calls == &calls; });
}

// A rejected call is numbered with the host calls. If the other ranks made theirs on the GPU, the
// next CUDA call would pair with it, so that waits until all ranks are known to have rejected it.
bool DeviceQueue::must_wait(const DeviceJob& job) {
  const std::uint32_t before =
      job.completion ? job.rejections_before : job.context->calls.rejections();
  return job.context->calls.settled_rejections() < before;
}

bool DeviceQueue::may_start(const CallQueue& calls) const {
  return std::ranges::any_of(std::views::values(jobs_), [&](const DeviceJob& job) {
    return &job.context->calls == &calls && !must_wait(job);
  });
}

bool DeviceQueue::is_unfinished(const CallQueue& calls) const {
  return std::ranges::any_of(jobs_, [&](const auto& entry) {
    return &entry.second.context->calls == &calls &&
           (entry.second.completion || is_announced(entry.first));
  });
}

void DeviceQueue::for_each_queued(const CallQueue& calls, const CallQueue::Visitor& visit) const {
  for (const auto& [call, job] : jobs_) {
    if (&job.context->calls != &calls || !job.completion || call == current_ || call == next_)
      continue;
    for (std::size_t part = 0; part < job.parts; ++part) {
      if (!visit(*job.start(part))) return;
    }
  }
}

bool DeviceQueue::open(const DeviceJob& job) {
  if (!job.context->status.failed() && must_wait(job)) return false;
  return job.slices == 0 || pipes_[job.pipe].open(job.stage_blocks, job.ring_shift);
}

void DeviceQueue::run(Operation& operation, const DeviceJob& job) {
  operation.pipe = &pipes_[job.pipe];
  operation.replayed = !job.completion;
  operation.lone_kernel = job.slices == 0;
  job.context->calls.run_on_device(operation);
}

bool DeviceQueue::begin(DeviceJob& job) {
  if (!open(job)) return false;
  if (!job.completion) ++calls_in_process;
  if (job.context->status.failed()) return true;
  operation_ = job.start(0);
  run(*operation_, job);
  return true;
}

bool DeviceQueue::begin_follower() {
  const auto* leader = dynamic_cast<const Executor*>(operation_.get());
  if (leader == nullptr || next_ != 0) return false;
  const auto found = jobs_.find(pipes_[1 - jobs_.at(current_).pipe].holder());
  if (found == jobs_.end() || found->second.beside != current_) return false;
  if (!follower_) follower_ = found->second.start(0);
  if (!leader->may_lead(*follower_->call()) || !open(found->second)) return false;
  next_ = found->first;
  dynamic_cast<Executor&>(*follower_).follow(leader);
  run(*follower_, found->second);
  return true;
}

// A call may have run to its end in spite of the failure.
bool DeviceQueue::blocks_stream(const DeviceJob& job) const {
  return job.slices == 0 ? !log_.front_has_ended() : pipes_[job.pipe].holds_stream(job.slices);
}

// The program may be waiting for the stream, and would then do so for ever.
void DeviceQueue::watch_held(const ExecContext& context) {
  if (!hold_) hold_ = Hold{Clock::now()};
  const Config& config = context.members.config();
  const Clock::duration held = Clock::now() - hold_->since;
  if (held > kQuietHold && !std::exchange(hold_->has_warned, true)) {
    log_warning(concat(context.status.failure().what(),
                       "; its stream stays blocked until the group is aborted, shrunk or closed"));
  }
  if (config.on_held) {
    const auto limit = config.timeout < kNoTimeout ? config.timeout : kLastResort;
    if (held > limit && !std::exchange(hold_->has_run_out, true)) config.on_held();
  } else if (held > (context.status.is_seen() ? kSeenHold : kUnseenHold)) {
    context.status.end_process(
        "that call still blocks its stream. To go on after such an error, catch it, "
        "and abort, shrink or close the group.");
  }
}

// Lets a failed call's stream run to its end. Returns whether it has.
bool DeviceQueue::release(const DeviceJob& job) {
  if (blocks_stream(job)) {
    job.context->status.note_lost_call(MemoryType::kDevice);
    if (job.context->status.holds_streams()) {
      watch_held(*job.context);
      return false;
    }
  }
  return job.slices == 0 ? log_.front_has_ended() : pipes_[job.pipe].flush(job.slices);
}

void DeviceQueue::reset() {
  const DeviceJob& job = jobs_.at(current_);
  const std::shared_ptr<Completion> completion = job.completion;
  const std::shared_ptr<ExecContext> context = job.context;
  operation_.reset();
  if (job.slices == 0) {
    log_.pop();
  } else {
    pipes_[job.pipe].reset();
  }
  if (completion) cuda::store_flag(flags_.ended, flags_.ended + 1);
  --calls_in_process;
  if (completion || (job.removed && !is_announced(current_))) erase(current_);
  current_ = std::exchange(next_, 0);
  part_ = 0;
  if (current_ != 0 && follower_) {
    dynamic_cast<Executor&>(*follower_).follow(nullptr);
    operation_ = std::move(follower_);
  }
  follower_.reset();
  hold_.reset();
  if (completion) completion->finish(context->status);
}

bool DeviceQueue::advance() {
  if (jobs_.empty()) return false;
  if (current_ == 0) {
    // A job that is not found yet is in the engine's inbox.
    const auto announced = jobs_.find(next_announced());
    if (announced == jobs_.end() || !begin(announced->second)) return false;
    current_ = announced->first;
    return true;
  }
  const DeviceJob& job = jobs_.at(current_);
  const bool over = operation_ ? operation_->finished : release(job);
  if (!over) return jobs_.size() > 1 && begin_follower();
  if (operation_ && ++part_ < job.parts) {
    operation_ = job.start(part_);
    run(*operation_, job);
  } else {
    reset();
  }
  return true;
}

}  // namespace accl::runtime
