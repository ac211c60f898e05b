#pragma once

#include <c10/util/Synchronized.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <unordered_map>
#include <vector>

#include "call.h"
#include "errors.h"
#include "group.h"

namespace pybind11 {
class object;
}

namespace accl::torch_adapter {

inline constexpr const char* kBackendName = "accl";

// Torch's handle on a group, for CPU and CUDA tensors alike.
//
// A method that only some releases of torch have is not marked `override`, so that this compiles
// against all of them, and against any snapshot between two.
// NOLINTBEGIN(modernize-use-override)
class Backend final : public c10d::Backend {
 public:
  using TensorLists = std::vector<Tensors>;

  struct Options : c10d::Backend::Options {
    explicit Options(std::chrono::milliseconds timeout = kBackendDefaultTimeout)
        : c10d::Backend::Options(kBackendName, timeout) {}

    c10::intrusive_ptr<c10d::Backend::Options> clone() const {
      return c10::make_intrusive<Options>(*this);
    }
  };

  // What a backend needs to meet its next ranks.
  struct Reconfigurable {
    c10::intrusive_ptr<c10d::Store> store;
    std::string name;
    std::string handle;
  };

  Backend(Communicator communicator, GroupConfig config);
  // It has no group until it is reconfigured.
  Backend(int rank, int size, std::chrono::milliseconds timeout, bool like_gloo,
          Reconfigurable reconfigurable);

  Communicator& communicator() { return group_->communicator(); }
  const GroupConfig& config() const { return group_->config(); }

  // The group's life: backend.cpp.
  const std::string getBackendName() const override { return kBackendName; }
  c10::intrusive_ptr<Options> options() const { return options_; }
  c10::intrusive_ptr<c10d::Backend::Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void addEphemeralTimeout(const std::chrono::milliseconds& timeout);
  // Torch asks the ranks to agree on where the count starts. Here it is 0 on all of them.
  void setSequenceNumberForGroup() { collectives_ = 0; }
  std::uint64_t getSequenceNumberForGroup() override { return collectives_; }
  // Torch calls it on every member of a group that is made with `device_id=`.
  void eagerConnectSingleDevice(at::Device device) override;
  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(
      const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
      const c10::intrusive_ptr<c10d::Backend::Options>& opts) override;
  // The same ranks with an order of calls of their own, for a thread that saves checkpoints. The
  // first call is a collective. It ends with this backend.
  c10::intrusive_ptr<Backend> background();
  c10d::ErrorType getError() override;
  void waitForPendingWorks() override;
  void abort() override;
  void shutdown() override;
  WorkPtr barrier(const c10d::BarrierOptions& opts) override;
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) override;

  bool supportsAbortHooks() const { return true; }
  void registerAbortHook(std::int64_t id, AbortHooks::Hook hook) {
    hooks_->add(id, std::move(hook));
  }
  void unregisterAbortHook(std::int64_t id) { hooks_->remove(id); }

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  // reconfigure.cpp.
  bool supportsReconfigure() const override { return reconfigurable_.has_value(); }
  c10d::ReconfigureHandle get_reconfigure_handle() const override;
  WorkPtr reconfigure(const c10d::ReconfigureOptions& opts) override;
#endif

  // merge.cpp.
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<c10d::Backend::Options>& opts,
                                          const int& rank, const int& size) override;

  // GPU memory: memory.cpp.
  std::unordered_map<std::string, std::uint64_t> getMemoryStats();
  void suspend();
  void resume();
  bool supportsTensorAlloc(c10::DeviceIndex device) override;
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;
  // Its accl.torch.memory.Memory. It needs the GIL.
  pybind11::object memory();

  // Smaller groups: shrink.cpp.
  bool supportsShrinking() const { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(
      const std::vector<std::int64_t>& ranks_to_exclude, int shrink_flags,
      const c10::intrusive_ptr<c10d::Backend::Options>& opts_override);
  c10::intrusive_ptr<Backend> shrink_to_survivors(int min_size, std::chrono::milliseconds patience);
  // For a process group's second backend: one like this, of the ranks of the first's successor.
  c10::intrusive_ptr<Backend> shrink_like(Backend& model);

  // Collectives that reduce: reductions.cpp.
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& opts) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& opts) override;
  WorkPtr reduce_scatter_single(at::Tensor& output, at::Tensor& input,
                                const c10d::ReduceScatterOptions& opts);
  WorkPtr reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts);

  // sparse.cpp.
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override;

  // Collectives that only move data: movements.cpp.
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override;
  WorkPtr all_gather_single(at::Tensor& output, at::Tensor& input,
                            const c10d::AllgatherOptions& opts);
  WorkPtr all_gather_single_coalesced(Tensors& outputs, Tensors& inputs,
                                      const c10d::AllgatherOptions& opts);
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override;
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& opts);
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override;
  WorkPtr all_to_all_single(at::Tensor& output, at::Tensor& input,
                            std::vector<std::int64_t>& output_splits,
                            std::vector<std::int64_t>& input_splits,
                            const c10d::AllToAllOptions& opts);
  // Torch has no such call.
  WorkPtr all_to_all_counted(const at::Tensor& output, const at::Tensor& input,
                             const at::Tensor& output_counts, const at::Tensor& input_counts,
                             bool async);

  // The names that torch calls before 2.14.
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& opts) {
    return reduce_scatter_single(output, input, opts);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) {
    return reduce_scatter_single_coalesced(outputs, inputs, opts);
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& opts) {
    return all_gather_single(output, input, opts);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& opts) {
    return all_gather_single_coalesced(outputs, inputs, opts);
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_splits,
                        std::vector<std::int64_t>& input_splits,
                        const c10d::AllToAllOptions& opts) {
    return all_to_all_single(output, input, output_splits, input_splits, opts);
  }

  // Sends, receives and batches: transfers.cpp.
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  // Without it batch_isend_irecv gives a Work for each transfer, which Gloo's users count on.
  bool supportsCoalescing() const override { return !like_gloo_; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

 private:
  struct Memory;

  struct TensorTransfer {
    Transfer::Direction direction;
    Tensors tensors;
    std::optional<int> peer;  // Empty: any source.
    int tag;
  };

  // What one thread has asked for since startCoalescing.
  struct Batch {
    std::vector<TensorTransfer> transfers;
    BatchWork::Parts collectives;
    c10::intrusive_ptr<StandInWork> stand_in;
  };

  // Runs `body(call)`, which checks all its arguments and then starts the core's calls. What it
  // throws before the first of those becomes a rejection, so that the other ranks hear of it.
  template <typename Opts, typename Body>
  WorkPtr run(Collective collective, c10d::OpType type, const Opts& opts, const Tensors& results,
              Body body) {
    const std::uint64_t number = ++collectives_;
    const std::shared_ptr<Group> group = group_.hold();
    return with_torch_errors([&]() -> WorkPtr {
      Call call(
          *group, opts.asyncOp, opts.timeout,
          {*this, options_->global_ranks_in_group, type, collective, number, root_or(opts, rank_)});
      try {
        body(call);
      } catch (const c10::Error& error) {
        if (call.started()) throw;
        communicator().reject(collective, error.what_without_backtrace());
      }
      c10::intrusive_ptr<TorchWork> work = call.finish(type, results);
      if (work && coalescing()) batch_.collectives.push_back(work);
      return work;
    });
  }

  c10::intrusive_ptr<Backend> shrink_with(ShrinkOptions options, std::chrono::milliseconds timeout);
  c10::intrusive_ptr<Backend> background_if_made() {
    return background_.withLock([](const auto& backend) { return backend; });
  }
  bool coalescing() const { return batch_owner_ == std::this_thread::get_id(); }
  WorkPtr post(TensorTransfer transfer);
  c10::intrusive_ptr<TorchWork> start(const std::vector<TensorTransfer>& transfers,
                                      c10d::OpType type);

  // Under the GIL. It outlives the group that it is registered in.
  std::shared_ptr<Memory> memory_;
  CurrentGroup group_;
  const bool like_gloo_;
  const c10::intrusive_ptr<Options> options_;
  const std::shared_ptr<AbortHooks> hooks_ = std::make_shared<AbortHooks>();
  const std::optional<Reconfigurable> reconfigurable_;
  std::set<std::int64_t> used_uuids_;
  std::atomic<bool> is_shut_down_ = false;
  std::atomic<std::uint64_t> collectives_ = 0;
  std::atomic<std::uint64_t> transfers_ = 0;
  std::optional<at::Device> attached_;  // Torch tells a split group nothing of its device.

  c10::Synchronized<c10::intrusive_ptr<Backend>> background_;

  std::atomic<std::thread::id> batch_owner_;
  Batch batch_;  // Touched only by its owner.

  // Torch asks for each split and merge once for each device type, with the same store.
  c10::weak_intrusive_ptr<c10d::Store> last_store_{c10::intrusive_ptr<c10d::Store>()};
  c10::weak_intrusive_ptr<c10d::Backend> last_made_{c10::intrusive_ptr<c10d::Backend>()};
};
// NOLINTEND(modernize-use-override)

}  // namespace accl::torch_adapter
