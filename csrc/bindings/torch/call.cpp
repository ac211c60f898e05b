#include "call.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>

#include "callback_pool.h"
#include "convert.h"
#include "cuda_work.h"
#include "old_releases.h"
#include "overlap.h"

namespace accl::torch_adapter {

Call::Call(Group& group, bool async, std::chrono::milliseconds timeout,
           const ProfiledCall::Subject& subject)
    : group_(group),
      options_{.async = async, .timeout = group.timeouts().for_call(timeout)},
      is_transfer_(!subject.collective),
      profiled_(ProfiledCall::of(subject)) {}

Call::~Call() {
  // Only after an exception between two of the core's calls.
  if (stream_ || all_done(works_)) return;
  CallbackPool::instance().run_after(works_, [held = std::move(held_)] {});
}

void Call::enter(c10::Device device) {
  device_ = device;
  if (!device.is_cuda()) return;
  stream_ = current_stream(device);
  if (options_.async) {
    side_ = group_.side_stream(device, peer_);
    const c10::Stream caller = *stream_;
    stream_ = side_->fork(caller, overlaps_);
    if (!is_transfer_) lent_ = std::make_unique<LentMemory>(caller, *stream_);
  }
  // Stand-ins are made, filled and freed on this stream, so the allocator orders their reuse.
  stream_guard_.reset_stream(*stream_);
  options_.stream = native_handle(*stream_);
}

void Call::may_overlap(const at::Tensor& input, const at::Tensor& output) {
  constexpr std::size_t kLeastBytes = std::size_t{4} << 20;
  if (!options_.async || !group_.communicator().overlaps_calls()) return;
  check_tensor(input);
  check_tensor(output);
  overlaps_ = is_plain(input) && is_plain(output) &&
              std::max(input.nbytes(), output.nbytes()) >= kLeastBytes;
}

void Call::use(const at::Tensor& tensor) {
  check_tensor(tensor);
  if (!device_) enter(tensor.device());
  TORCH_CHECK(tensor.device() == *device_, "a call's tensors must be on one device, but these are ",
              "on ", *device_, " and ", tensor.device());
  if (!options_.async) return;
  if (lent_) {
    lent_->add(tensor.storage());
  } else if (stream_) {
    // As with torch's NCCL backend, a program may resize a storage that it is sending.
    c10::impl::VirtualGuardImpl(c10::kCUDA)
        .recordDataPtrOnStream(tensor.storage().data_ptr(), *stream_);
  } else {
    held_.push_back(tensor.storage());
  }
}

Reduction Call::reduction(const c10d::ReduceOp& op, const at::Tensor& data) {
  check_tensor(data);
  TorchReduction converted = to_reduction(op, data);
  device_factor_ = std::move(converted.device_factor);
  if (device_factor_.defined()) use(device_factor_);
  return converted.reduction;
}

Buffer Call::buffer_of(const at::Tensor& plain) const {
  const Buffer typed = to_buffer(plain);
  return as_bytes_ ? Buffer{typed.data, typed.bytes(), DataType::kUInt8, typed.device} : typed;
}

at::Tensor Call::stand_in(const at::Tensor& tensor, bool filled) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  at::Tensor plain = at::empty(tensor.sizes(), tensor.options());
  if (filled) plain.copy_(tensor);
  held_.push_back(plain.storage());
  return plain;
}

at::Tensor Call::scaled(const at::Tensor& tensor) {
  at::Tensor plain = stand_in(tensor, /*filled=*/false);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  // Torch has no arithmetic on 8-bit floats.
  const at::ScalarType wide = tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  return plain.copy_(tensor.to(wide) * device_factor_.to(wide).reshape({}));
}

Buffer Call::written(const at::Tensor& tensor, const at::Tensor& stand_in) {
  TORCH_CHECK(at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
              "an output has elements that share memory, as after expand(); clone() it first");
  copies_.push_back({options_.async ? tensor.tensor_data() : tensor, stand_in});
  return buffer_of(stand_in);
}

Buffer Call::input(const at::Tensor& tensor, bool separate) {
  use(tensor);
  if (profiled_) profiled_->inputs.push_back(tensor);
  if (device_factor_.defined()) return buffer_of(scaled(tensor));
  if (is_plain(tensor) && !separate) return buffer_of(tensor);
  return buffer_of(stand_in(tensor, /*filled=*/true));
}

Buffer Call::output(const at::Tensor& tensor, bool separate) {
  use(tensor);
  if (profiled_) profiled_->outputs.push_back(tensor);
  if (is_plain(tensor) && !separate) return buffer_of(tensor);
  return written(tensor, stand_in(tensor, /*filled=*/false));
}

Call::InPlace Call::in_place(const at::Tensor& tensor, bool separate) {
  if (device_factor_.defined()) return {input(tensor), output(tensor, separate)};
  use(tensor);
  note_in_place(tensor);
  const Buffer buffer = is_plain(tensor) && !separate
                            ? buffer_of(tensor)
                            : written(tensor, stand_in(tensor, /*filled=*/true));
  return {buffer, buffer};
}

std::vector<Buffer> Call::inputs(const Tensors& tensors) {
  std::vector<Buffer> buffers;
  buffers.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) buffers.push_back(input(tensor));
  return buffers;
}

std::vector<Buffer> Call::outputs(const Tensors& tensors) {
  std::vector<Buffer> buffers;
  buffers.reserve(tensors.size());
  const bool separate = Extents(tensors).overlap_each_other();
  for (const at::Tensor& tensor : tensors) buffers.push_back(output(tensor, separate));
  return buffers;
}

void Call::note_in_place(const at::Tensor& tensor) {
  if (profiled_) profiled_->outputs.push_back(profiled_->inputs.emplace_back(tensor));
}

void Call::note_splits(const std::vector<std::int64_t>& inputs,
                       const std::vector<std::int64_t>& outputs) {
  if (!profiled_) return;
  profiled_->input_splits = inputs;
  profiled_->output_splits = outputs;
}

void Call::add(Work work) {
  started_ = true;
  group_.timeouts().note_call(work);
  if (stream_) group_.note_cuda_call(work, peer_.has_value());
  if (stream_ || options_.async) {
    works_.push_back(std::move(work));
  } else {
    work.wait();
  }
}

c10::intrusive_ptr<TorchWork> Call::finish(c10d::OpType type, const Tensors& results) {
  started_ = true;
  if (profiled_ && !stream_) profiled_->extend_over(works_);
  return stream_ ? finish_on_stream(type, results) : finish_on_host(type, results);
}

c10::intrusive_ptr<TorchWork> Call::finish_on_host(c10d::OpType type, const Tensors& results) {
  if (!options_.async) {
    copy_back(std::exchange(copies_, {}));
    // In this mode torch keeps whatever it is given, and later waits on it without a check.
    if (!c10d::allow_inflight_collective_as_graph_input()) return {};
  }
  const bool has_copies = !copies_.empty();
  auto state = std::make_shared<HostState>(works_, std::move(held_), std::move(copies_));
  if (has_copies) {
    // The outputs are due whether or not anyone waits.
    group_.note_copy_back(state);
    CallbackPool::instance().run_after(works_, [state] { state->settle(); });
  }
  return c10::make_intrusive<HostWork>(group_.communicator().rank(), type,
                                       std::exchange(works_, {}), results, std::move(state));
}

c10::intrusive_ptr<TorchWork> Call::finish_on_stream(c10d::OpType type, const Tensors& results) {
  copy_back(copies_);
  if (overlaps_) side_->let_next_overlap();
  const bool blocking = group_.config().cuda_failure == CudaFailure::kRaiseInWait;
  if (!options_.async) {
    for (const Work& work : works_) {
      if (blocking || work.done()) work.wait();
    }
    if (!c10d::allow_inflight_collective_as_graph_input()) return {};
  }
  return c10::make_intrusive<CudaWork>(group_.communicator().rank(), type, std::move(works_),
                                       results, *stream_, std::move(side_), std::move(lent_),
                                       blocking);
}

}  // namespace accl::torch_adapter
