#include "backend.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <utility>

#include "cuda_work.h"
#include "errors.h"
#include "old_releases.h"

namespace accl::torch_adapter {

Backend::Backend(Communicator communicator, GroupConfig config)
    : c10d::Backend(communicator.rank(), communicator.size()),
      group_(Group::make(std::move(communicator), std::move(config))),
      like_gloo_(group_->config().like_gloo),
      options_(c10::make_intrusive<Options>(group_->config().timeout)) {
  group_->config().abort_trigger->connect(hooks_);
  init();
}

c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions() {
  // A copy, because ProcessGroup::splitGroup writes the child's name and timeout into it.
  return options_->clone();
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0) throw_backend_error("a timeout must be above 0");
  options_->timeout = timeout;
  if (const auto group = group_.get()) group->timeouts().set(timeout);
}

void Backend::addEphemeralTimeout(const std::chrono::milliseconds& timeout) {
  if (timeout.count() < 0) throw_backend_error("a timeout cannot be extended by less than 0");
  if (const auto group = group_.get()) group->timeouts().extend(timeout);
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  // A Gloo group inherits the default group's device, and seldom uses it.
  if (!device.is_cuda() || like_gloo_) return;
  if (const auto group = group_.get()) {
    with_torch_errors([&] { group->communicator().attach_device(device.index()); });
  }
  attached_ = device;
}

c10::intrusive_ptr<c10d::Backend> Backend::split(
    const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
    const c10::intrusive_ptr<c10d::Backend::Options>& opts) {
  if (store && last_store_.lock() == store) return last_made_.lock();
  for (const int rank : ranks) {
    if (rank >= 0 && rank < size_) continue;
    throw_backend_error(c10::str("cannot split rank ", rank, " from a group of ", size_, " ranks"));
  }
  GroupConfig config = group_->config();
  config.name = name_in(*opts);
  config.timeout = opts->timeout;
  const auto place = std::ranges::find(ranks, rank_);
  const int color = place == ranks.end() ? -1 : std::ranges::min(ranks);
  // Not through the store: torch's name for a split, and so its keys, can differ between ranks.
  std::optional<Communicator> part = with_torch_errors([&] {
    return communicator().split(color, static_cast<int>(place - ranks.begin()), config.for_core());
  });

  c10::intrusive_ptr<c10d::Backend> result;
  if (part) {
    if (part->size() != std::ssize(ranks)) {
      throw_backend_error(c10::str("the ranks disagree about a split: rank ",
                                   communicator().global_ranks()[rank_], " listed ", ranks.size(),
                                   " members, but ", part->size(), " joined"));
    }
    const auto child = c10::make_intrusive<Backend>(std::move(*part), std::move(config));
    const std::vector<std::uint64_t>& ours = options_->global_ranks_in_group;
    for (const int rank : ranks) {
      child->options_->global_ranks_in_group.push_back(ours.empty() ? rank : ours.at(rank));
    }
    result = child;
    if (attached_) result->eagerConnectSingleDevice(*attached_);
  }
  last_store_ = c10::weak_intrusive_ptr<c10d::Store>(store);
  last_made_ = c10::weak_intrusive_ptr<c10d::Backend>(result);
  return result;
}

c10::intrusive_ptr<Backend> Backend::background() {
  if (auto made = background_if_made()) return made;
  GroupConfig config = group_->config();
  config.name += "/background";
  config.timeout = options_->timeout;
  std::optional<Communicator> twin =
      with_torch_errors([&] { return communicator().split(0, 0, config.for_core()); });
  auto made = c10::make_intrusive<Backend>(std::move(twin.value()), std::move(config));
  made->group_->config().abort_trigger->connect(hooks_);
  background_.withLock([&](auto& backend) { backend = made; });
  return made;
}

c10d::ErrorType Backend::getError() {
  const auto group = group_.get();
  const std::exception_ptr error = group ? group->communicator().error() : nullptr;
  if (!error) return c10d::ErrorType::SUCCESS;
  await_abort_hooks();
  return is_timeout(error) ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
}

void Backend::waitForPendingWorks() {
  const auto group = group_.get();
  if (!group) return;
  with_torch_errors([&] {
    group->communicator().synchronize();
    group->finish_cuda_calls(std::nullopt);
  });
  group->finish_copy_backs();
}

void Backend::abort() {
  const auto group = group_.get();
  if (!group) return;
  // As with torch's NCCL backend, an abort counts as a failure only where the backend outlives it.
  if (reconfigurable_) {
    group->config().abort_trigger->fire();
    await_abort_hooks();
  }
  if (const auto other = background_if_made()) other->abort();
  with_torch_errors([&] { group->communicator().abort("the process group was aborted"); });
}

void Backend::shutdown() {
  is_shut_down_ = true;
  // A hook may hold the process group, in a cycle that Python cannot see.
  const auto drop_hooks = c10::make_scope_exit([&] {
    await_abort_hooks();
    hooks_->clear();
  });
  const auto group = group_.get();
  if (!group) return;
  if (const auto other = background_if_made()) other->shutdown();
  with_torch_errors([&] { group->close({.failure = group->config().current_failure()}); });
  group->finish_copy_backs();
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  WorkPtr work = run(Collective::kBarrier, c10d::OpType::BARRIER, opts, {}, [&](Call& call) {
    // Torch drops opts.device on the way here, and a plain barrier() arrives as a CPU call.
    std::optional<c10::Device> device = active_cuda_device();
    if (bound_device_id_ && bound_device_id_->is_cuda()) device = bound_device_id_;
    if (!opts.device_ids.empty() && c10::impl::hasDeviceGuardImpl(c10::kCUDA)) {
      device = c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(opts.device_ids.front()));
    }
    group_->finish_cuda_calls(like_gloo_ ? std::nullopt : device);
    call.add(communicator().barrier(call.options()));
  });
  group_->finish_copy_backs();
  return work;
}

// Errors begin with the phrases that programs know from Gloo, and then name every missing rank.
void Backend::monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) {
  using namespace std::chrono_literals;
  c10d::BarrierOptions blocking;
  blocking.asyncOp = false;
  // As in Gloo, the time counts from rank 0's arrival, so the others may wait much longer for it.
  if (rank_ == 0) blocking.timeout = opts.timeout == 0ms ? 1ms : opts.timeout;
  try {
    run(Collective::kBarrier, c10d::OpType::BARRIER, blocking, {},
        [&](Call& call) { call.add(communicator().barrier(call.options())); });
  } catch (const BlamingError& error) {
    std::string preamble;
    if (rank_ != 0) {
      preamble = c10::str("Rank ", rank_,
                          " successfully reached monitoredBarrier, but received errors while "
                          "waiting for send/recv from rank 0. ");
    } else if (error.cause().code() == ErrorCode::kTimeout) {
      preamble = "Rank 0 timed out in monitoredBarrier. ";
    }
    if (const std::span<const int> missing = error.ranks(); rank_ == 0 && !missing.empty()) {
      preamble +=
          wait_all_ranks ? "Ranks " + c10::Join(", ", missing) : c10::str("Rank ", missing[0]);
      preamble += " failed to pass monitoredBarrier. ";
    }
    throw BlamingError(error.cause(), preamble);
  }
}

}  // namespace accl::torch_adapter
