#pragma once

#include <ATen/core/ivalue.h>

#include <chrono>
#include <exception>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "accl/work.h"

namespace accl::torch_adapter {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

bool all_done(const std::vector<Work>& works);
// The first error so far, as ACCL reported it.
std::exception_ptr first_error(const std::vector<Work>& works);
// A future for a list of tensors. With `devices`, waiting for it orders their current streams.
FuturePtr make_future(std::vector<c10::Device> devices = {});

// What torch's handles on host calls, CUDA calls and batches of them share.
class TorchWork : public c10d::Work {
 public:
  TorchWork(int rank, c10d::OpType type, std::vector<accl::Work> works, Tensors results);

  bool isSuccess() const override;
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  Tensors result() override;
  void synchronize() override;
  // Throws when `timeout` passes, and leaves the call running.
  bool wait(std::chrono::milliseconds timeout) override;
  FuturePtr getFutureResult() override;

  const std::vector<accl::Work>& works() const { return works_; }
  const Tensors& results() const { return results_; }

  // Whether wait() with no timeout blocks the thread until the works are done.
  virtual bool blocks() const = 0;
  // Makes the results safe for the caller to use. If blocks(), the works are done.
  virtual void hand_over() = 0;

  // What torch has registered in place of this, and should forget once this has been waited for.
  void registered_as(const WorkPtr& stand_in) { stand_in_ = stand_in; }

 protected:
  // Returns when every work has succeeded or failed, since until then its buffers are in use.
  void block(std::chrono::milliseconds timeout) const;

 private:
  const std::vector<accl::Work> works_;
  const Tensors results_;
  c10::weak_intrusive_ptr<c10d::Work> stand_in_{WorkPtr()};
};

// Covers the calls between startCoalescing and endCoalescing.
class BatchWork final : public TorchWork {
 public:
  using Parts = std::vector<c10::intrusive_ptr<TorchWork>>;

  BatchWork(int rank, Parts parts);

  bool isCompleted() override;
  FuturePtr getFuture() override;
  bool blocks() const override { return false; }
  void hand_over() override;

 private:
  const Parts parts_;
};

// For the transfers of a batch that has yet to start, when torch registers a Work for each tensor.
class StandInWork final : public c10d::Work {
 public:
  using c10d::Work::Work;

  void stand_for(c10::intrusive_ptr<TorchWork> batch);
  bool isCompleted() override { return batch_ && batch_->isCompleted(); }
  bool wait(std::chrono::milliseconds timeout) override;

 private:
  c10::intrusive_ptr<TorchWork> batch_;
};

}  // namespace accl::torch_adapter
