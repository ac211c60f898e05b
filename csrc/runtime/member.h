#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "accl/communicator.h"
#include "collectives/selector.h"
#include "plan/machine.h"
#include "runtime/endpoint.h"
#include "runtime/group.h"
#include "runtime/kernel_calls.h"
#include "runtime/pacer.h"
#include "runtime/tuning/group_profile.h"

namespace accl::runtime {

// The callers' side of a group: it picks each call's plan, and hands the call to the driver and,
// for CUDA buffers, to the stream.
class Member {
 public:
  // From here on, the group's early messages are kept.
  Member(std::shared_ptr<Endpoint> endpoint, std::uint64_t id, Config config);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member();

  // `seat` is the rank's GPU in an assumed machine. It defaults to its place on its host.
  void form(int rank, std::vector<Card> cards, std::optional<int> seat = {});

  // Those that are threads, and so may have kernels on a GPU at the same time.
  static int ranks_in_process();
  const plan::Machine& machine() const { return machine_; }
  int seat() const { return seat_; }

  Group& group() const { return *group_; }
  const std::shared_ptr<Endpoint>& endpoint() const { return endpoint_; }
  // The same on all ranks, for the same split.
  std::uint64_t next_split_id(int color) { return hash_of(group_->id(), ++splits_, color); }

  // Throws if the group is closed or has failed, or if this process is a forked child.
  void check_usable() const;
  // Throws kUnsupported or kInvalidArgument unless calls can use this CUDA device.
  void check_device(int device);

  // A collective, which does nothing the second time. The first CUDA collective calls it.
  void attach(int device);

  Work run(Call&& call, const CallOptions& options);
  Work run(std::vector<Transfer> transfers, const CallOptions& options);
  // Numbers a call that this rank has rejected, so that the others learn of it.
  void take_place_of(Collective collective, const std::string& reason);
  std::uint64_t register_buffer(const Buffer& buffer);
  void deregister_buffer(std::uint64_t id);
  void synchronize();
  void close(const CloseOptions& options);
  std::exception_ptr error();

  std::vector<Candidate> candidates(const collectives::Demand& demand, std::size_t block_bytes);
  std::vector<Rule> rules();
  void set_rules(std::vector<Rule> rules);
  ClusterShape shape(int device);

  // A blocking allgather, for set-up. `purpose` is the root of its signature.
  template <typename Value>
  std::vector<Value> exchange(const Value& own, std::int16_t purpose = Signature::kSetUp) {
    std::vector<Value> all(group_->size());
    exchange_bytes(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)),
                   purpose);
    return all;
  }

  // Calls `action` with the endpoint's feeder, locked, and with the device current.
  template <typename Action>
  auto with_gpu(int device, const Action& action) {
    Endpoint::Feeding& feeding = endpoint_->feeding();
    const std::scoped_lock lock(feeding.mutex);
    if (!feeding.feeder) feeding.feeder = cuda::Feeder::open(endpoint_->gates());
    const auto scope = feeding.feeder->enter(device);
    return action(*feeding.feeder);
  }

 private:
  std::shared_ptr<collectives::Selector> make_selector(plan::Topology topology) const;
  std::chrono::milliseconds timeout_of(const CallOptions& options) const;
  void exchange_bytes(std::span<const std::byte> own, std::span<std::byte> all,
                      std::int16_t purpose);
  // These two are called under attach_mutex_, or before any call.
  void adopt_rules(std::vector<Rule> rules);
  void adopt_device_rules(int device);
  void settle_rejections();
  Work run_inline(std::unique_ptr<Operation> operation);
  Work run_on_host(std::unique_ptr<Operation> operation, bool async);
  void drain(std::optional<CloseOptions> closing);

  struct DeviceCall;
  void prepare(DeviceCall& ready, Call& call, const collectives::Demand& demand,
               cuda::Feeder& feeder);
  Work run_on_gpu(Call call, const collectives::Demand& demand, void* stream);
  Work run_on_gpu(std::vector<Transfer> transfers, std::chrono::milliseconds timeout, void* stream);
  Work enqueue(cuda::Feeder& feeder, void* stream, cuda::Program& program, DeviceJob job,
               bool paced);
  void pin_neighbours(cuda::Feeder& feeder);
  bool shares_gpu_with_process(std::uint64_t gpu) const;
  bool shares_gpu_with_thread(std::uint64_t gpu) const;
  void fail_group(std::string_view what, const Error& error, bool spoils);

  std::shared_ptr<Endpoint> endpoint_;
  plan::Machine machine_;
  int seat_ = 0;
  std::shared_ptr<Group> group_;
  bool timeout_is_set_ = false;  // By ACCL_TIMEOUT, which overrides each call's.
  std::unique_ptr<Pacer> pacer_;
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
  bool profile_applies_ = true;  // Until set_rules().
  std::atomic<bool> attached_{false};
  std::atomic<int> checked_device_{kHostMemory};

  // Under the endpoint's feeding mutex.
  std::shared_ptr<collectives::Selector> device_selector_;
  std::shared_ptr<Registry> registry_;
  std::shared_ptr<KernelCalls> kernels_;  // Null without peer access.
  bool pinned_ = false;
};

}  // namespace accl::runtime
