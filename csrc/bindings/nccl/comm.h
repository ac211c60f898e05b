#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "accl/communicator.h"
#include "gpu.h"
#include "ops.h"
#include "rank_thread.h"

namespace accl::nccl {

struct Traits {
  int device = kHostMemory;
  bool blocking = true;
  std::string name = "nccl";
  // It counts as formed even if a rank is lost at once, so that all can shrink it in turn.
  bool may_start_failed = false;
};

// What an ncclComm_t stands for. It exists before its group has formed, and if that fails.
class Comm {
 public:
  // What became of the group, for the core's callbacks.
  struct Outcome {
    std::string error;               // Only the thread that holds the progress engine uses it.
    std::atomic<bool> told = false;  // Whether the program has asked for it.
  };

  // If `claimed`, the rank thread is released once forming has ended either way.
  Comm(Traits traits, std::shared_ptr<RankThread> rank_thread, bool claimed);

  const Traits& traits() const { return traits_; }
  const std::shared_ptr<RankThread>& rank_thread() const { return rank_thread_; }
  Ops& ops() { return ops_; }
  gpu::Detour& detour() { return detour_; }

  // A collective: `join` makes the group with the Config that it is given.
  void form(const std::function<Communicator(Config)>& join);
  // For a communicator that will never form.
  void give_up(const std::exception_ptr& error);

  // Throws unless the group has formed. It may have failed since.
  Communicator& core();
  // As core(), but also throws if the communicator is busy or finalized.
  Communicator& ready();
  // As ready(), but also throws if it is revoked.
  Communicator& ready_for_data();
  // Throws if a non-blocking call on it has not ended.
  void check_idle() const;
  // Marks the start and the end of a call that its caller does not wait for.
  void begin_background() { ++background_; }
  void end_background() { --background_; }
  // For ncclCommGetAsyncError: throws its error, if it has one.
  Result state() const;

  // These two are known once it has formed, and are the same on all ranks.
  std::uint64_t key() const { return key_; }
  bool all_have_gpus() const { return all_have_gpus_; }

  // Keeps the call for has_pending_cuda_call(), and notes whether it was captured.
  void note_cuda_call(Work work, Stream stream);
  bool has_pending_cuda_call();
  bool has_failed() const { return stage_ == Stage::kFormed && core_->failed(); }

  // Takes the place of a collective that this rank will not make, so that the others get an error.
  void reject(Collective collective, const std::exception_ptr& cause) noexcept;
  // Has abort() end the forming of `child`, in which a call on this communicator may be blocked.
  void adopt(const std::shared_ptr<Comm>& child);

  // The id that ncclCommGetUniqueId has made for the next grow.
  std::optional<UniqueId> swap_grow_id(std::optional<UniqueId> id);
  // Runs a split or a grow. If a revocation has failed the group, the ranks first form it anew.
  std::optional<Communicator> regroup(
      const std::function<std::optional<Communicator>(Communicator&)>& call);

  // Ends its calls and takes no more, from any thread. It is local, unless calls are pending.
  void revoke();
  bool is_revoked() const { return revoked_; }
  void finalize();
  // Fails the group on all ranks, and ends its calls.
  void cancel();
  // Aborts whatever is still waiting after `timeout`.
  void limit_waits(std::chrono::milliseconds timeout);
  void close();
  // Ends its calls and leaves, from any thread and at any stage.
  void abort();

 private:
  enum class Stage : std::uint8_t { kForming, kFormed, kNeverFormed };
  using Deadline = std::atomic<std::chrono::steady_clock::time_point>;

  Config config() const;
  void agree(Communicator& group);
  void abort_forming_children();

  Traits traits_;
  std::shared_ptr<RankThread> rank_thread_;
  bool claimed_;
  std::shared_ptr<Deadline> deadline_;
  std::shared_ptr<Outcome> outcome_ = std::make_shared<Outcome>();
  Ops ops_;
  gpu::Detour detour_;

  // Written before `stage_` leaves kForming, and never after.
  std::optional<Communicator> core_;
  std::exception_ptr forming_error_;
  std::uint64_t key_ = 0;
  bool all_have_gpus_ = false;

  std::atomic<Stage> stage_ = Stage::kForming;
  std::atomic<int> background_ = 0;
  std::atomic<bool> finalized_ = false;
  std::atomic<bool> revoked_ = false;
  std::atomic<bool> is_captured_ = false;  // No Work stands for a graph's replays.
  std::atomic<bool> aborted_ = false;
  std::atomic<bool> closed_ = false;

  std::mutex mutex_;
  std::vector<Work> cuda_calls_;
  std::size_t sweep_at_ = 0;
  std::vector<std::weak_ptr<Comm>> children_;
  std::optional<UniqueId> grow_id_;
};

}  // namespace accl::nccl
