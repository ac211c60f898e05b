#pragma once

#include <c10/core/Stream.h>
#include <c10/util/Synchronized.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "abort_hooks.h"
#include "accl/communicator.h"
#include "cuda_work.h"
#include "host_work.h"
#include "timeouts.h"

namespace accl::torch_adapter {

// What becomes of a failed CUDA call, whose output is garbage that later kernels would read.
enum class CudaFailure : std::uint8_t {
  kEndProcess,
  kHoldStream,   // Its stream stays blocked until the program aborts the group.
  kRaiseLater,   // From the next call, or a wait that comes late enough.
  kRaiseInWait,  // Every wait blocks the thread, so it sees the call's outcome.
};

// From the variables that torch's NCCL backend reads.
CudaFailure cuda_failure_from_environment();

struct GroupConfig {
  std::string name;
  std::chrono::milliseconds timeout;
  std::function<void()> interrupt;
  std::function<std::string()> current_failure;  // For CloseOptions::failure.
  std::string machine;
  // The job asked for Gloo, which it may use while a stream waits for another group's ranks.
  bool like_gloo = false;
  CudaFailure cuda_failure = cuda_failure_from_environment();
  mutable std::shared_ptr<AbortTrigger> abort_trigger = nullptr;

  // For one new group. It makes a new trigger, so that a copy of a parent's config shares none.
  Config for_core() const;
};

// A communicator, and what torch's calls on it share.
class Group {
 public:
  // The group is listed for close_all().
  static std::shared_ptr<Group> make(Communicator communicator, GroupConfig config);
  // Closes this process's groups; with a `failure`, aborts them first instead of finishing calls.
  static void close_all(const std::string& failure);

  // As with Gloo, a failed host call that nobody waited for is no error here.
  void close(const CloseOptions& options);

  Communicator& communicator() { return communicator_; }
  const GroupConfig& config() const { return config_; }

  Timeouts& timeouts() { return timeouts_; }

  // Where asynchronous calls on `device` run. As with torch's NCCL backend, the sends and receives
  // with a `peer` that are in no batch have a stream of their own.
  std::shared_ptr<SideStream> side_stream(c10::Device device, std::optional<int> peer);

  void note_cuda_call(const Work& work, bool is_with_peer);
  void note_copy_back(const std::shared_ptr<HostState>& state);
  // Blocks until the group's collectives and batches, and the current stream of `device`, have run.
  void finish_cuda_calls(std::optional<c10::Device> device);
  // Writes the outputs of finished host calls that nobody has waited for.
  void finish_copy_backs();

 private:
  Group(Communicator communicator, GroupConfig config);

  Communicator communicator_;
  const GroupConfig config_;
  Timeouts timeouts_{config_.timeout};

  std::atomic<bool> has_cuda_calls_ = false;
  std::mutex mutex_;
  std::map<std::pair<c10::DeviceIndex, std::optional<int>>, std::shared_ptr<SideStream>> sides_;
  Work last_cuda_call_;  // A barrier gives its error, and then waits for the streams.
  std::vector<std::weak_ptr<HostState>> copy_backs_;
  std::size_t sweep_at_ = 0;
};

// A backend's group, which `reconfigure` may replace while other threads use it.
class CurrentGroup {
 public:
  explicit CurrentGroup(std::shared_ptr<Group> group = nullptr) : group_(std::move(group)) {}

  // Null before the first `reconfigure`, when the next two throw.
  std::shared_ptr<Group> get() const {
    return group_.withLock([](const auto& group) { return group; });
  }
  std::shared_ptr<Group> hold() const;
  std::shared_ptr<Group> operator->() const { return hold(); }

  std::shared_ptr<Group> exchange(std::shared_ptr<Group> next) {
    return group_.withLock([&](auto& group) { return std::exchange(group, std::move(next)); });
  }

 private:
  c10::Synchronized<std::shared_ptr<Group>> group_;
};

}  // namespace accl::torch_adapter
