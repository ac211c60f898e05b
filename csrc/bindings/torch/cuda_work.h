#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <functional>
#include <optional>
#include <vector>

#include "work.h"

// CUDA through torch's device-neutral interface, so that the adapter needs no CUDA headers.
namespace accl::torch_adapter {

c10::Stream current_stream(c10::Device device);

// The calling thread's CUDA device, if the process has used it. Never starts CUDA.
std::optional<c10::Device> active_cuda_device();

// Blocks until `stream` has run what it holds now. Calls `interrupt` about every 50 ms.
void drain(const c10::Stream& stream, const std::function<void()>& interrupt);

// A call on CUDA tensors. Waiting for it orders the current stream, and blocks the thread only
// with a timeout or when `blocking`.
class CudaWork final : public TorchWork {
 public:
  // The call is all that `stream` holds now, which must be the current stream.
  CudaWork(int rank, c10d::OpType type, std::vector<accl::Work> works, Tensors results,
           const c10::Stream& stream, bool blocking);

  bool isCompleted() override;
  void blockCurrentStream() override;
  FuturePtr getFuture() override;
  Tensors result() override { return results(); }
  bool blocks() const override { return blocking_; }
  void hand_over() override { blockCurrentStream(); }

 private:
  const c10::Device device_;
  const bool blocking_;
  c10::Event end_{c10::kCUDA};
  const FuturePtr future_;
};

}  // namespace accl::torch_adapter
