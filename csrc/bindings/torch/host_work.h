#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "work.h"

namespace accl::torch_adapter {

// Holding a tensor would not keep its memory: the caller may assign to its `.data`.
using Storages = std::vector<c10::Storage>;

// A plain stand-in for an output that has gaps, or another order.
struct CopyBack {
  at::Tensor output;
  at::Tensor stand_in;
};

void copy_back(const std::vector<CopyBack>& copies);

// What an asynchronous host call needs until it is done. It outlives its HostWork if that is
// dropped early.
class HostState {
 public:
  HostState(std::vector<Work> works, Storages held, std::vector<CopyBack> copies);

  // If the call is done, makes sure that its outputs are written. Returns whether it is done.
  bool settle();

 private:
  const std::vector<Work> works_;
  const Storages held_;
  const std::vector<CopyBack> copies_;
  std::once_flag copied_;
};

// An asynchronous call on CPU tensors. A call that is simply waited for never involves the
// callback pool.
class HostWork final : public TorchWork {
 public:
  HostWork(int rank, c10d::OpType type, std::vector<accl::Work> works, Tensors results,
           std::shared_ptr<HostState> state);
  ~HostWork() override;

  bool isCompleted() override;
  FuturePtr getFuture() override;
  bool blocks() const override { return true; }
  void hand_over() override;

 private:
  class Promise;

  const std::shared_ptr<HostState> state_;
  std::shared_ptr<Promise> promise_;  // Guarded by mutex_.
};

}  // namespace accl::torch_adapter
