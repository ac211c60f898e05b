#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/comm/worker.h"
#include "runtime/device/device_calls.h"
#include "runtime/tuning/group_profile.h"

namespace accl::runtime {

// The callers' side of a group. It picks each call's plan, and hands the call to the engine or, for
// CUDA buffers, to DeviceCalls.
class CommImpl {
 public:
  // For a step of the library's own, whose time not even ACCL_TIMEOUT overrides.
  using FixedTimeout = std::optional<std::chrono::milliseconds>;

  // From here on, the group's early messages are kept.
  CommImpl(std::shared_ptr<Worker> worker, std::uint64_t id, Config config);
  CommImpl(const CommImpl&) = delete;
  CommImpl& operator=(const CommImpl&) = delete;
  ~CommImpl();

  // `gpu_index` is the rank's GPU in an assumed machine. It defaults to its place on its host.
  void form(int rank, std::vector<PeerInfo> infos, std::optional<int> gpu_index = {},
            FixedTimeout timeout = {});

  const Membership& members() const { return state_->members(); }
  GroupStatus& status() const { return state_->status(); }
  CommState& state() const { return *state_; }
  const std::shared_ptr<Worker>& worker() const { return worker_; }
  DeviceCalls& device_calls() { return *device_calls_; }
  int gpu_index() const { return placement_.gpu_index; }
  // The same on all ranks, for the same split.
  std::uint64_t next_split_id(int color) { return hash_of(members().id(), ++splits_, color); }

  // Throws if the group is closed or has failed, or if this process is a forked child.
  void check_usable() const;
  // A collective, which does nothing the second time. The first CUDA collective calls it.
  void attach(int device);
  // The same, and returns the topology with the links that work.
  plan::Topology attached_topology(int device);

  Work run(Call&& call, const CallOptions& options, FixedTimeout timeout = {});
  Work run(std::vector<Transfer> transfers, const CallOptions& options);
  // Numbers a call that this rank has rejected, so that the others learn of it.
  void take_place_of(Collective collective, const std::string& reason);
  // For set-up. `purpose` is the root of its signature.
  AllGather all_gather(std::int16_t purpose = Signature::kSetUp, FixedTimeout timeout = {});

  void deregister_buffer(std::uint64_t id);
  void synchronize();
  void close(const CloseOptions& options);
  std::exception_ptr error();

  // These four are in comm_tuning.cpp.
  std::vector<Candidate> candidates(const collectives::Demand& demand, std::size_t block_bytes);
  std::vector<Rule> rules();
  void set_rules(std::vector<Rule> rules);
  ClusterShape shape(int device);

 private:
  std::shared_ptr<collectives::Selector> make_selector(plan::Topology topology) const;
  std::chrono::milliseconds timeout_of(const CallOptions& options) const;
  // These two are called under attach_mutex_, or before any call.
  void adopt_rules(std::vector<Rule> rules);
  void adopt_device_rules();
  ClusterShape attached_shape();
  void settle_rejections();
  Work run_inline(std::unique_ptr<Operation> operation);
  Work run_on_host(std::unique_ptr<Operation> operation, bool async);
  void drain(std::optional<CloseOptions> closing);

  std::shared_ptr<Worker> worker_;
  Placement placement_;
  std::shared_ptr<CommState> state_;
  std::optional<DeviceCalls> device_calls_;  // Once it has formed.
  bool timeout_is_set_ = false;              // By ACCL_TIMEOUT, which overrides each call's.
  std::uint64_t splits_ = 0;
  std::atomic<bool> closed_{false};
  int exceptions_ = std::uncaught_exceptions();  // More at its end mean that a stack unwinds.

  std::mutex mutex_;
  std::vector<Rule> rules_;
  std::shared_ptr<collectives::Selector> selector_;  // For host calls.
  Work rejection_;                                   // The latest.
  std::atomic<bool> has_rejection_{false};

  std::mutex attach_mutex_;
  std::optional<GroupProfile> profile_;
  std::atomic<bool> attached_{false};
};

}  // namespace accl::runtime
