#include "cuda_work.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "errors.h"

namespace accl::torch_adapter {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device);
}

std::optional<c10::Device> active_cuda_device() {
  // Asking the driver anything would start it, after which forked children cannot use CUDA.
  if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA)) return std::nullopt;
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(c10::kCUDA));
  if (allocator == nullptr || !allocator->initialized()) return std::nullopt;
  const c10::Device device = c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
  if (!at::detail::getCUDAHooks().hasPrimaryContext(device.index())) return std::nullopt;
  return device;
}

void drain(const c10::Stream& stream, const std::function<void()>& interrupt) {
  using Clock = std::chrono::steady_clock;
  using namespace std::chrono_literals;
  if (stream.query()) return;
  c10::Event end(c10::kCUDA);
  end.record(stream);
  // Polled, because cudaEventSynchronize spins and is deaf to Ctrl-C.
  const auto start = Clock::now();
  for (auto checked = start; !end.query();) {
    const auto now = Clock::now();
    std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 16, 2ms));
    if (now - checked < 50ms) continue;
    checked = now;
    interrupt();
  }
}

CudaWork::CudaWork(int rank, c10d::OpType type, std::vector<accl::Work> works, Tensors results,
                   const c10::Stream& stream, bool blocking)
    : TorchWork(rank, type, std::move(works), std::move(results)),
      device_(stream.device()),
      blocking_(blocking),
      future_(make_future({device_})) {
  end_.record(stream);
  // A CUDA future is complete from the start, and holds an event from the current stream.
  future_->markCompleted(c10::IValue(this->results()));
}

bool CudaWork::isCompleted() { return !isSuccess() || (all_done(works()) && end_.query()); }

void CudaWork::blockCurrentStream() { end_.block(current_stream(device_)); }

FuturePtr CudaWork::getFuture() {
  if (blocking_) with_torch_errors([&] { block(kNoTimeout); });
  const std::exception_ptr error = exception();
  if (!error) return future_;
  FuturePtr failed = make_future({device_});
  failed->setError(error);
  return failed;
}

}  // namespace accl::torch_adapter
