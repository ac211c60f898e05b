#include "comm.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <random>
#include <utility>

#include "errors.h"

namespace accl::nccl {
namespace {

using Clock = std::chrono::steady_clock;

// Programs also abort as their usual way to leave. A rank whose calls end within this time leaves
// in good order, and so does not fail the ranks that are still finishing theirs.
constexpr auto kAbortTimeout = std::chrono::milliseconds(100);

// The reason that a revocation aborts a group with. The other ranks know it by that.
constexpr std::string_view kRevoked = "the communicator was revoked";

// Such a program would wait for its stream for ever, and a released one would give it garbage.
void end_process_unless_told(const Comm::Outcome& outcome) {
  if (outcome.told || outcome.error.empty()) return;
  (void)std::fprintf(
      stderr,
      "ACCL: %s\nACCL: ending the process, because that call still blocks its stream, "
      "and the program has not asked ncclCommGetAsyncError why.\n",
      outcome.error.c_str());
  // Not exit(): its handlers would wait for that very stream.
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

Comm::Comm(Traits traits, std::shared_ptr<RankThread> rank_thread, bool claimed)
    : traits_(std::move(traits)),
      rank_thread_(std::move(rank_thread)),
      claimed_(claimed),
      deadline_(std::make_shared<Deadline>(Clock::time_point::max())),
      detour_(traits_.device) {}

Config Comm::config() const {
  return {.name = traits_.name,
          // NCCL has no timeout, and its programs may keep a rank waiting for hours.
          .timeout = std::chrono::milliseconds::max(),
          .interrupt =
              [deadline = deadline_] {
                if (Clock::now() < deadline->load()) return;
                throw Error(ErrorCode::kAborted, "the communicator was aborted");
              },
          .on_failure =
              [outcome = outcome_](const Error& error, bool on_stream) {
                outcome->error = error.what();
                // No call is there to return the error, and the program may never poll for it.
                if (on_stream) warn(error.what());
              },
          .on_held = [outcome = outcome_] { end_process_unless_told(*outcome); }};
}

void Comm::form(const std::function<Communicator(Config)>& join) {
  Communicator group = join(config());
  try {
    agree(group);
  } catch (const Error&) {
    if (!traits_.may_start_failed || !group.error()) throw;
  }
  core_.emplace(std::move(group));
  if (claimed_) rank_thread_->release();
  stage_ = Stage::kFormed;
  if (aborted_) abort();
}

void Comm::agree(Communicator& group) {
  const bool has_gpu = traits_.device != kHostMemory;
  std::random_device random;
  std::array<std::uint64_t, 2> sums{has_gpu ? 1U : 0U, (std::uint64_t{random()} << 32) | random()};
  const Buffer buffer{sums.data(), sums.size(), DataType::kUInt64};
  group.all_reduce(buffer, buffer);
  all_have_gpus_ = std::cmp_equal(sums[0], group.size());
  key_ = sums[1];
  if (sums[0] != 0) group.attach_device(traits_.device);
}

void Comm::give_up(const std::exception_ptr& error) {
  if (stage_ != Stage::kForming) return;
  forming_error_ = error;
  if (claimed_) rank_thread_->release();
  stage_ = Stage::kNeverFormed;
}

Communicator& Comm::core() {
  const Stage stage = stage_;
  if (stage == Stage::kNeverFormed) std::rethrow_exception(forming_error_);
  if (stage == Stage::kForming) check_idle();
  return *core_;
}

Communicator& Comm::ready() {
  check_idle();
  if (finalized_) fail(Result::kInvalidUsage, "the communicator has been finalized");
  return core();
}

Communicator& Comm::ready_for_data() {
  if (revoked_) fail(Result::kInvalidUsage, "the communicator has been revoked");
  return ready();
}

void Comm::check_idle() const {
  if (stage_ == Stage::kForming || background_ != 0) {
    refuse("the communicator is not ready: end the group that made it, and poll ",
           "ncclCommGetAsyncError until it no longer gives ncclInProgress");
  }
}

Result Comm::state() const {
  if (stage_ == Stage::kForming || background_ != 0) return Result::kInProgress;
  const std::exception_ptr error = core_ ? core_->error() : forming_error_;
  // A watchdog may still poll while the process exits.
  if (!error || closed_ || revoked_) return Result::kSuccess;
  outcome_->told = true;
  std::rethrow_exception(error);
}

// Transfers end in any order. The list is swept when it has doubled, so a call costs the same.
void Comm::note_cuda_call(Work work, Stream stream) {
  if (work.done() && gpu::is_capturing(traits_.device, stream)) is_captured_ = true;
  const std::scoped_lock lock(mutex_);
  if (cuda_calls_.size() >= sweep_at_) {
    std::erase_if(cuda_calls_, std::mem_fn(&Work::done));
    sweep_at_ = 2 * cuda_calls_.size();
  }
  cuda_calls_.push_back(std::move(work));
}

bool Comm::has_pending_cuda_call() {
  const std::scoped_lock lock(mutex_);
  return !std::ranges::all_of(cuda_calls_, &Work::done);
}

void Comm::reject(Collective collective, const std::exception_ptr& cause) noexcept {
  try {
    core().reject(collective, message_of(cause));
  } catch (...) {  // NOLINT(bugprone-empty-catch): it always throws, and the caller has `cause`.
  }
}

void Comm::adopt(const std::shared_ptr<Comm>& child) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(children_, [](const auto& other) { return other.expired(); });
  children_.push_back(child);
}

std::optional<UniqueId> Comm::swap_grow_id(std::optional<UniqueId> id) {
  const std::scoped_lock lock(mutex_);
  return std::exchange(grow_id_, id);
}

// A rank that aborts the group does so before it gets here, so the first try fails on all or none.
std::optional<Communicator> Comm::regroup(
    const std::function<std::optional<Communicator>(Communicator&)>& call) {
  const bool was_revoked = revoked_;  // A revocation from now on is meant to end this call.
  try {
    return call(core());
  } catch (const Error& error) {
    const bool by_peer =
        !revoked_ && std::string_view(error.what()).find(kRevoked) != std::string_view::npos;
    if (!has_failed() || !(was_revoked || by_peer)) throw;
  }
  // On a thread of its own, since the caller's may stand for other ranks.
  Communicator anew = std::async(std::launch::async, [&] {
                        return core().shrink({.exclude = std::vector<int>()});
                      }).get();
  return call(anew);
}

// Ranks that are still finishing a call which this one has finished are not disturbed.
void Comm::revoke() {
  Communicator& group = core();
  if (finalized_) refuse("the communicator has been finalized");
  if (revoked_.exchange(true)) refuse("the communicator has already been revoked");
  abort_forming_children();
  const std::future<void> idle = std::async(std::launch::async, [&] { group.synchronize(); });
  if (idle.wait_for(kAbortTimeout) != std::future_status::ready || group.failed() || is_captured_) {
    group.abort(std::string(kRevoked));
  }
}

void Comm::finalize() {
  finalized_ = true;
  core().synchronize();
}

void Comm::cancel() { core().abort(); }

void Comm::limit_waits(std::chrono::milliseconds timeout) { *deadline_ = Clock::now() + timeout; }

void Comm::close() {
  closed_ = true;
  if (stage_ != Stage::kFormed) return;
  try {
    core_->close();
  } catch (const Error&) {
    if (!aborted_ && Clock::now() < deadline_->load()) throw;
  }
}

void Comm::abort() {
  aborted_ = true;
  if (stage_ != Stage::kFormed) {
    limit_waits({});  // If the group forms all the same, form() comes back here.
    return;
  }
  limit_waits(kAbortTimeout);
  abort_forming_children();
  close();
}

void Comm::abort_forming_children() {
  const std::scoped_lock lock(mutex_);
  for (const auto& adopted : children_) {
    const std::shared_ptr<Comm> child = adopted.lock();
    if (child && child->stage_ == Stage::kForming) child->abort();
  }
}

}  // namespace accl::nccl
