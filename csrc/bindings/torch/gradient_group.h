#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "accl/types.h"
#include "work.h"

namespace accl::torch_adapter {

// The group that a DDP reducer is given in place of its own, to compress its gradients. Nothing
// else can reach it, and a reducer's only float32 all_reduces are its buckets. Unlike a comm hook,
// it leaves DDP's division as it is, and leaves room for the user's hook.
class GradientGroup final : public c10d::ProcessGroup {
 public:
  GradientGroup(c10::intrusive_ptr<c10d::ProcessGroup> group, Compression compression);

  // The compression of the all_reduce that this thread is in. Torch's dispatcher lies between a
  // group and its backend, and has no room for an option of ours.
  static Compression current();

  // A reducer makes no other calls.
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;

 private:
  const c10::intrusive_ptr<c10d::ProcessGroup> group_;
  const Compression compression_;
};

}  // namespace accl::torch_adapter
