#include "runtime/device_queue.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "runtime/group.h"

namespace accl::runtime {
namespace {

// How long a failed call holds the ring for neighbours that have not yet noticed.
constexpr auto kQuarantine = std::chrono::milliseconds(1000);

}  // namespace

void DeviceQueue::add(std::uint32_t call, DeviceJob job) {
  Group& group = *job.group;
  job.rejections_before = group.rejections();
  if (group.failed() && job.completion) job.completion->finish(group, group.error());
  jobs_.emplace(call, std::move(job));
  count_ = jobs_.size();
}

void DeviceQueue::remove(std::uint32_t call) {
  // A graph's last replay may have left the stream, and still be ending here.
  if (call == current_ || call == read_gate(gates_.holder)) {
    current_removed_ = true;
    return;
  }
  jobs_.erase(call);
  count_ = jobs_.size();
}

void DeviceQueue::fail(Group& group) {
  for (const DeviceJob& job : std::views::values(jobs_)) {
    if (job.group.get() == &group && job.completion) job.completion->finish(group, group.error());
  }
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
  const std::uint32_t holder = read_gate(gates_.holder);
  return std::ranges::any_of(jobs_, [&](const auto& entry) {
    return entry.second.group.get() == &group && (entry.second.completion || entry.first == holder);
  });
}

bool DeviceQueue::begin(DeviceJob& job) {
  Group& group = *job.group;
  if (spoiled_) {
    group.fail(
        Error(ErrorCode::kAborted,
              concat(group.place("a CUDA call"), ": rank ", group.rank(),
                     " lost its staging memory when another group failed; make a new group")));
  }
  if (!group.failed() && must_wait(job)) return false;
  started_ = !group.failed();
  if (started_) group.run_on_device(job.start());
  return true;
}

// Lets a failed call's stream run to its end. Returns whether the ring can go to the next call.
bool DeviceQueue::release(const DeviceJob& job) {
  if (!failed_at_) failed_at_ = Clock::now();
  write_gate(gates_.may_copy_out, job.slices);
  write_gate(gates_.may_copy_in, job.slices);
  if (read_gate(gates_.copied_out) < job.slices || read_gate(gates_.copied_in) < job.slices) {
    return false;
  }
  const Group& group = *job.group;
  const bool quiet = !started_ || std::ranges::all_of(group.local_ranks(), [&](int rank) {
    return rank == group.rank() || group.has_failed(rank) || group.has_departed(rank) ||
           group.neighbour(rank)->gone;
  });
  if (!quiet && Clock::now() - *failed_at_ < kQuarantine) return false;
  if (!quiet) spoiled_ = true;
  return true;
}

void DeviceQueue::reset() {
  const std::shared_ptr<Completion> completion = jobs_.at(current_).completion;
  const std::shared_ptr<Group> group = jobs_.at(current_).group;
  for (std::uint32_t* gate :
       {&gates_.may_copy_out, &gates_.copied_out, &gates_.may_copy_in, &gates_.copied_in}) {
    write_gate(*gate, 0);
  }
  write_gate(gates_.holder, 0);
  if (completion) write_gate(gates_.ended, ++ended_);
  if (std::exchange(current_removed_, false) || completion) jobs_.erase(current_);
  count_ = jobs_.size();
  current_ = 0;
  failed_at_.reset();
  if (completion) completion->finish(*group);
}

bool DeviceQueue::advance() {
  if (jobs_.empty()) return false;
  if (current_ == 0) {
    // A job that is not found yet is in the engine's inbox.
    const auto announced = jobs_.find(read_gate(gates_.holder));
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
