#include "runtime/device_queue.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/log.h"
#include "runtime/group.h"
#include "runtime/monitor/journal.h"

namespace accl::runtime {
namespace {

// How long a failed call holds the ring for neighbours that have not yet noticed.
constexpr auto kQuarantine = std::chrono::milliseconds(1000);
// How long a failed call may block its stream before a warning, and before the process ends.
constexpr auto kQuietHold = std::chrono::milliseconds(1000);
constexpr auto kUnseenHold = std::chrono::milliseconds(10'000);
constexpr auto kSeenHold = std::chrono::milliseconds(60'000);
// By then a stream has done all that it can without the rank that is awaited.
constexpr auto kSettled = std::chrono::milliseconds(200);

}  // namespace

void DeviceQueue::add(std::uint32_t call, DeviceJob job) {
  Group& group = *job.group;
  job.rejections_before = group.rejections();
  if (group.failed()) {
    group.report_late_cuda_call();
    end_with_error(job);
  }
  jobs_.emplace(call, std::move(job));
  count_ = jobs_.size();
}

// A call cannot give the gates up without us, so whatever is in the log came before their holder.
std::uint32_t DeviceQueue::next_announced() const {
  const std::uint32_t holder = read_gate(gates_.holder);
  const std::uint32_t logged = read_gate(gates_.log[gates_.log_taken % cuda::kLogEntries]);
  return logged != 0 ? logged : holder;
}

bool DeviceQueue::is_announced(std::uint32_t call) const {
  for (std::uint32_t ahead = 0; ahead < cuda::kLogEntries; ++ahead) {
    const std::uint32_t logged =
        read_gate(gates_.log[(gates_.log_taken + ahead) % cuda::kLogEntries]);
    if (logged == call) return true;
    if (logged == 0) break;
  }
  return call == read_gate(gates_.holder);
}

void DeviceQueue::remove(std::uint32_t call) {
  const auto job = jobs_.find(call);
  if (job == jobs_.end()) return;
  job->second.removed = true;
  if (!is_announced(call)) jobs_.erase(job);
  count_ = jobs_.size();
}

void DeviceQueue::end_with_error(const DeviceJob& job) {
  Group& group = *job.group;
  if (job.completion) {
    group.note_lost_call(Lane::kDevice);
    job.completion->finish(group, group.error());
  }
  if (job.abort != nullptr && !group.holds_streams()) write_gate(*job.abort, 1);
}

void DeviceQueue::fail(Group& group) {
  for (const DeviceJob& job : std::views::values(jobs_)) {
    if (job.group.get() == &group) end_with_error(job);
  }
}

bool DeviceQueue::awaits_rank() const {
  const Operation* running =
      current_ == 0 ? nullptr : jobs_.at(current_).group->running(Lane::kDevice);
  return running != nullptr && !running->moved && Clock::now() - running->still_since > kSettled &&
         running->awaited().rank >= 0;
}

bool DeviceQueue::holds(const Group& group) const {
  return std::ranges::any_of(std::views::values(jobs_),
                             [&](const DeviceJob& job) { return job.group.get() == &group; });
}

// A rejected call is numbered in the host lane. If the other ranks made theirs on the GPU, the next
// CUDA call would pair with it, so that waits until all ranks are known to have rejected it.
bool DeviceQueue::must_wait(const DeviceJob& job) {
  const std::uint32_t before = job.completion ? job.rejections_before : job.group->rejections();
  return job.group->settled_rejections() < before;
}

bool DeviceQueue::may_start(const Group& group) const {
  return std::ranges::any_of(std::views::values(jobs_), [&](const DeviceJob& job) {
    return job.group.get() == &group && !must_wait(job);
  });
}

bool DeviceQueue::is_unfinished(const Group& group) const {
  return std::ranges::any_of(jobs_, [&](const auto& entry) {
    return entry.second.group.get() == &group &&
           (entry.second.completion || is_announced(entry.first));
  });
}

void DeviceQueue::for_each_queued(const Group& group,
                                  const std::function<bool(Operation&)>& visit) const {
  for (const auto& [call, job] : jobs_) {
    if (job.group.get() != &group || !job.completion || call == current_) continue;
    if (!visit(*job.start())) return;
  }
}

void DeviceQueue::spoil(Group& failed) {
  if (spoiled_) return;
  try {
    std::rethrow_exception(failed.error());
  } catch (const Error& error) {
    spoiled_by_ = failed.health().blame().as_cause(error);
  }
  spoiled_ = true;
}

Error DeviceQueue::refusal_for(Group& group) const {
  const Error loss(ErrorCode::kAborted, "it has lost its staging memory, and needs new groups");
  return group.health().blame().follow(spoiled_by_, group.own_failure("a CUDA call", loss));
}

bool DeviceQueue::begin(DeviceJob& job) {
  Group& group = *job.group;
  if (spoiled_ && !group.failed()) group.fail(refusal_for(group));
  if (!group.failed() && must_wait(job)) return false;
  started_ = !group.failed();
  if (started_) {
    std::unique_ptr<Operation> operation = job.start();
    operation->replayed = !job.completion;
    operation->lone_kernel = job.slices == 0;
    group.run_on_device(std::move(operation));
  }
  return true;
}

// A call may have run to its end in spite of the failure.
bool DeviceQueue::blocks_stream(const DeviceJob& job) const {
  return job.slices == 0 ? !logged_call_has_ended(gates_)
                         : read_gate(gates_.may_copy_in) < job.slices;
}

// The program may be waiting for the stream, and would then do so for ever.
void DeviceQueue::watch_held(const Group& group) {
  if (!hold_) hold_ = Hold{Clock::now()};
  const Config& config = group.config();
  const Clock::duration held = Clock::now() - hold_->since;
  if (held > kQuietHold && !std::exchange(hold_->has_warned, true)) {
    log_warning(concat(group.journal().error(),
                       "; its stream stays blocked until the group is aborted, shrunk or closed"));
  }
  if (config.on_held) {
    const auto limit = config.timeout < kNoTimeout ? config.timeout : kLastResort;
    if (held > limit && !std::exchange(hold_->has_run_out, true)) config.on_held();
  } else if (held > (group.is_error_seen() ? kSeenHold : kUnseenHold)) {
    group.end_process(
        "that call still blocks its stream. To go on after such an error, catch it, "
        "and abort, shrink or close the group.");
  }
}

// Lets a failed call's stream run to its end. Returns whether the ring can go to the next call.
bool DeviceQueue::release(const DeviceJob& job) {
  if (blocks_stream(job)) {
    job.group->note_lost_call(Lane::kDevice);
    if (job.group->holds_streams()) {
      watch_held(*job.group);
      return false;
    }
  }
  if (job.slices == 0) return logged_call_has_ended(gates_);
  if (!failed_at_) failed_at_ = Clock::now();
  write_gate(gates_.may_copy_out, job.slices);
  write_gate(gates_.may_copy_in, job.slices);
  if (read_gate(gates_.copied_out) < job.slices || read_gate(gates_.copied_in) < job.slices) {
    return false;
  }
  const bool quiet = !started_ || job.group->neighbours_have_stopped();
  if (!quiet && Clock::now() - *failed_at_ < kQuarantine) return false;
  if (!quiet) spoil(*job.group);
  return true;
}

void DeviceQueue::reset() {
  const DeviceJob& job = jobs_.at(current_);
  const std::shared_ptr<Completion> completion = job.completion;
  const std::shared_ptr<Group> group = job.group;
  if (job.slices == 0) {
    write_gate(gates_.log[gates_.log_taken % cuda::kLogEntries], 0);
    write_gate(gates_.log_taken, gates_.log_taken + 1);
  } else {
    for (std::uint32_t* gate :
         {&gates_.may_copy_out, &gates_.copied_out, &gates_.may_copy_in, &gates_.copied_in}) {
      write_gate(*gate, 0);
    }
    write_gate(gates_.holder, 0);
  }
  if (completion) write_gate(gates_.ended, ++ended_);
  if (completion || (job.removed && !is_announced(current_))) jobs_.erase(current_);
  count_ = jobs_.size();
  current_ = 0;
  failed_at_.reset();
  hold_.reset();
  if (completion) completion->finish(*group);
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
  const bool over =
      job.group->failed() ? release(job) : job.group->running(Lane::kDevice) == nullptr;
  if (over) reset();
  return over;
}

}  // namespace accl::runtime
