#include "group.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "errors.h"

namespace accl::torch_adapter {
namespace {

// TORCH_NCCL_<name>, or else its older spelling, in lower case.
std::string torch_variable(const std::string& name) {
  const char* raw = std::getenv(("TORCH_NCCL_" + name).c_str());
  if (raw == nullptr) raw = std::getenv(("NCCL_" + name).c_str());
  std::string value = raw != nullptr ? raw : "";
  std::ranges::transform(value, value.begin(), [](unsigned char c) { return std::tolower(c); });
  return value;
}

[[noreturn]] void end_process(const Error& error) {
  std::fprintf(stderr,
               "ACCL: %s\nACCL: ending the process, because a failed CUDA call leaves garbage in "
               "its output. Set TORCH_NCCL_BLOCKING_WAIT=1 to get an exception instead.\n",
               error.what());
  await_abort_hooks();
  // Not exit(): its handlers would wait for the very streams that are stuck.
  std::_Exit(EXIT_FAILURE);
}

struct Listing {
  pid_t owner;  // A forked child must leave its parent's groups alone.
  std::weak_ptr<Group> group;
};

std::mutex listings_mutex;
std::vector<Listing> listings;

}  // namespace

CudaFailure cuda_failure_from_environment() {
  const std::string blocking = torch_variable("BLOCKING_WAIT");
  for (const char* yes : {"1", "y", "yes", "t", "true"}) {
    if (blocking == yes) return CudaFailure::kRaiseInWait;
  }
  // Of torch's four modes, 1 and 3 end the process.
  const std::string mode = torch_variable("ASYNC_ERROR_HANDLING");
  if (mode == "0") return CudaFailure::kHoldStream;
  return mode == "2" ? CudaFailure::kRaiseLater : CudaFailure::kEndProcess;
}

Config GroupConfig::for_core() const {
  abort_trigger = std::make_shared<AbortTrigger>();
  const auto on_failure = [trigger = abort_trigger, mode = cuda_failure](const Error& error,
                                                                         bool on_stream) {
    trigger->fire();
    if (on_stream && mode == CudaFailure::kEndProcess) end_process(error);
  };
  Config config{.name = name,
                .timeout = timeout,
                .interrupt = interrupt,
                .on_failure = on_failure,
                .machine = machine};
  config.holds_streams =
      cuda_failure == CudaFailure::kEndProcess || cuda_failure == CudaFailure::kHoldStream;
  if (cuda_failure == CudaFailure::kHoldStream) config.on_held = [] {};  // However long it takes.
  return config;
}

Group::Group(Communicator communicator, GroupConfig config)
    : communicator_(std::move(communicator)), config_(std::move(config)) {}

std::shared_ptr<Group> Group::make(Communicator communicator, GroupConfig config) {
  std::shared_ptr<Group> group(new Group(std::move(communicator), std::move(config)));
  const std::lock_guard lock(listings_mutex);
  std::erase_if(listings, [](const Listing& listing) { return listing.group.expired(); });
  listings.push_back({getpid(), group});
  return group;
}

void Group::close_all(const std::string& failure) {
  std::vector<std::shared_ptr<Group>> groups;
  {
    const std::lock_guard lock(listings_mutex);
    for (const Listing& listing : listings) {
      if (listing.owner != getpid()) continue;
      if (auto group = listing.group.lock()) groups.push_back(std::move(group));
    }
  }
  if (!failure.empty()) {
    for (const auto& group : groups) group->communicator_.abort(failure);
  }
  for (const auto& group : groups) group->close({.occasion = CloseOptions::Occasion::kExit});
}

void Group::close(const CloseOptions& options) {
  try {
    communicator_.close(options);
  } catch (const Error&) {
    if (has_cuda_calls_) throw;
  }
}

std::shared_ptr<SideStream> Group::side_stream(c10::Device device, std::optional<int> peer) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<SideStream>& side = sides_[{device.index(), peer}];
  if (!side) side = std::make_shared<SideStream>(device);
  return side;
}

void Group::note_cuda_call(const Work& work, bool is_with_peer) {
  has_cuda_calls_ = true;
  // A captured call is done from the start, and must not hide an eager one that is not.
  if (is_with_peer || work.done()) return;
  const std::lock_guard lock(mutex_);
  last_cuda_call_ = work;
}

void Group::note_copy_back(const std::shared_ptr<HostState>& state) {
  const std::lock_guard lock(mutex_);
  if (copy_backs_.size() >= sweep_at_) {
    std::erase_if(copy_backs_, [](const auto& entry) { return entry.expired(); });
    sweep_at_ = 2 * copy_backs_.size();
  }
  copy_backs_.push_back(state);
}

void Group::finish_cuda_calls(std::optional<c10::Device> device) {
  std::unique_lock lock(mutex_);
  const Work last = last_cuda_call_;
  std::vector<c10::Stream> streams;
  for (const auto& [key, side] : sides_) {
    if (!key.second) std::ranges::copy(side->streams(), std::back_inserter(streams));
  }
  lock.unlock();
  last.wait();
  if (device) streams.push_back(current_stream(*device));
  for (const c10::Stream& stream : streams) {
    drain(stream, [&] {
      try {
        config_.interrupt();
      } catch (const std::exception&) {
        communicator_.abort("a barrier was interrupted");
        throw;
      }
    });
  }
}

void Group::finish_copy_backs() {
  std::unique_lock lock(mutex_);
  const std::vector<std::weak_ptr<HostState>> states = copy_backs_;
  lock.unlock();
  for (const auto& entry : states) {
    if (const auto state = entry.lock()) state->settle();
  }
}

std::shared_ptr<Group> CurrentGroup::hold() const {
  if (std::shared_ptr<Group> group = get()) return group;
  throw_backend_error(
      "the group was made with enable_reconfigure=True, and has no members until it is "
      "reconfigured");
}

}  // namespace accl::torch_adapter
