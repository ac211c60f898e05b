#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "accl/types.h"
#include "work.h"

namespace accl::torch_adapter {

// Sets the compression of this thread's all_reduces and reduce_scatters, until it is set again.
// Torch's dispatcher lies between a group and its backend, and has no room for an option of ours.
void ask_for_compression(Compression compression, std::shared_ptr<ErrorFeedback> feedback = {});
void compress_if_asked(Reduction& reduction);

// The group that a DDP reducer is given in place of its own, to compress its gradients. Nothing
// else can reach it, and a reducer's only float32 all_reduces are its buckets. Unlike a comm hook,
// it leaves DDP's division as it is, and leaves room for the user's hook.
class GradientGroup final : public c10d::ProcessGroup {
 public:
  GradientGroup(c10::intrusive_ptr<c10d::ProcessGroup> group, Compression compression);

  // A reducer makes no other calls.
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;

 private:
  const c10::intrusive_ptr<c10d::ProcessGroup> group_;
  const Compression compression_;
};

}  // namespace accl::torch_adapter
