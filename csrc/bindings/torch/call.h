#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <chrono>
#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "accl/communicator.h"
#include "group.h"
#include "host_work.h"
#include "profiling.h"

namespace accl::torch_adapter {

// One call from torch, from its tensors to its Work: it turns tensors into buffers, picks the
// stream, and keeps memory alive for as long as the core uses it.
//
// The first tensor decides the device. A bad tensor throws c10::Error. Ranks agree on the logical,
// row-major order of elements, so a tensor with any other layout goes through a plain stand-in.
class Call {
 public:
  Call(Group& group, bool async, std::chrono::milliseconds timeout,
       const ProfiledCall::Subject& subject);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  // Comes before the buffers of a call that only moves data. In a group that asked for Gloo, ranks
  // then need to agree only on the number of bytes.
  void moves_only() { as_bytes_ = group_.config().like_gloo; }
  // Comes before the buffer of a send or receive that is in no batch.
  void is_with(int peer) { peer_ = peer; }
  // Comes first in a collective of these two tensors alone, which the core gets as they are.
  void may_overlap(const at::Tensor& input, const at::Tensor& output);
  // Comes before the inputs, which it may have to scale.
  Reduction reduction(const c10d::ReduceOp& op, const at::Tensor& data);

  // With `separate`, the buffer shares no memory with the tensor.
  Buffer input(const at::Tensor& tensor, bool separate = false);
  Buffer output(const at::Tensor& tensor, bool separate = false);
  std::vector<Buffer> inputs(const Tensors& tensors);
  // Where outputs overlap each other, the later one wins, as in Gloo.
  std::vector<Buffer> outputs(const Tensors& tensors);

  struct InPlace {
    Buffer input;
    Buffer output;
  };
  InPlace in_place(const at::Tensor& tensor, bool separate = false);

  // Joins the device of a tensor that the core will not see.
  void use(const at::Tensor& tensor);

  // For the profiler, of what no buffer shows.
  void note_in_place(const at::Tensor& tensor);
  void note_splits(const std::vector<std::int64_t>& inputs,
                   const std::vector<std::int64_t>& outputs);

  // For the core's call, so it comes after the buffers. The profiler's events begin here.
  const CallOptions& options() {
    if (profiled_) profiled_->begin();
    return options_;
  }
  // Takes the core's handle on a call that was made with these buffers and options.
  void add(Work work);
  bool started() const { return started_; }

  // Null for a blocking call, as from torch's NCCL backend: it saves Python a round trip.
  c10::intrusive_ptr<TorchWork> finish(c10d::OpType type, const Tensors& results);

 private:
  void enter(c10::Device device);
  Buffer buffer_of(const at::Tensor& plain) const;
  at::Tensor stand_in(const at::Tensor& tensor, bool filled);
  at::Tensor scaled(const at::Tensor& tensor);
  Buffer written(const at::Tensor& tensor, const at::Tensor& stand_in);
  c10::intrusive_ptr<TorchWork> finish_on_host(c10d::OpType type, const Tensors& results);
  c10::intrusive_ptr<TorchWork> finish_on_stream(c10d::OpType type, const Tensors& results);

  Group& group_;
  CallOptions options_;
  bool started_ = false;
  bool as_bytes_ = false;
  bool is_transfer_;
  bool overlaps_ = false;
  std::optional<c10::Device> device_;
  std::optional<int> peer_;
  std::optional<c10::Stream> stream_;
  std::shared_ptr<SideStream> side_;
  std::unique_ptr<LentMemory> lent_;
  c10::OptionalStreamGuard stream_guard_;
  at::Tensor device_factor_;
  std::vector<Work> works_;
  Storages held_;
  std::vector<CopyBack> copies_;
  std::unique_ptr<ProfiledCall> profiled_;
};

}  // namespace accl::torch_adapter
