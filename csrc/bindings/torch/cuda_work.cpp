#include "cuda_work.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "errors.h"

namespace accl::torch_adapter {
namespace {

// Torch deals its streams out in turn. Those of high priority are seldom shared with compute.
c10::Stream stream_from_pool(c10::Device device) {
  return c10::impl::VirtualGuardImpl(c10::kCUDA)
      .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

}  // namespace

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

SideStream::SideStream(c10::Device device) : stream_(stream_from_pool(device)) {}

c10::Stream SideStream::fork(const c10::Stream& caller, bool overlaps) {
  const std::lock_guard lock(mutex_);
  if (may_switch_.exchange(false) && overlaps) {
    if (!other_) other_ = stream_from_pool(stream_.device());
    std::swap(stream_, *other_);
  }
  ++calls_;
  inputs_ready_.record(caller);
  inputs_ready_.block(stream_);
  return stream_;
}

std::vector<c10::Stream> SideStream::streams() const {
  const std::lock_guard lock(mutex_);
  return {other_.value_or(stream_), stream_};
}

c10::Stream SideStream::for_late_futures() const {
  const std::lock_guard lock(mutex_);
  if (!for_late_futures_) for_late_futures_ = stream_from_pool(stream_.device());
  return *for_late_futures_;
}

LentMemory::~LentMemory() {
  for (const c10::Storage& storage : storages_)
    c10::impl::VirtualGuardImpl(c10::kCUDA).recordDataPtrOnStream(storage.data_ptr(), user_);
}

void LentMemory::note_wait(const c10::Stream& waiting) {
  if (waiting != owner_) return;
  std::vector<c10::Storage> freed;  // Outside the lock, since that may take the GIL.
  const std::lock_guard lock(mutex_);
  freed.swap(storages_);
}

CudaWork::CudaWork(int rank, c10d::OpType type, std::vector<accl::Work> works, Tensors results,
                   const c10::Stream& stream, std::shared_ptr<const SideStream> side,
                   std::unique_ptr<LentMemory> lent, bool blocking)
    : TorchWork(rank, type, std::move(works), std::move(results)),
      stream_(stream),
      side_(std::move(side)),
      side_calls_(side_ ? side_->calls() : 0),
      lent_(std::move(lent)),
      blocking_(blocking) {
  end_.record(stream);
  if (!side_) future_of_results();
}

// A CUDA future is complete from the start, and holds an event from the current stream. That must
// not come after later calls.
FuturePtr CudaWork::future_of_results() {
  std::call_once(made_future_, [&] {
    const bool is_last = !side_ || side_->calls() == side_calls_;
    const c10::StreamGuard guard(is_last ? stream_ : side_->for_late_futures());
    if (!is_last) end_.block(guard.current_stream());
    results_future_ = make_future({stream_.device()});
    results_future_->markCompleted(c10::IValue(results()));
  });
  return results_future_;
}

bool CudaWork::isCompleted() { return !isSuccess() || (all_done(works()) && end_.query()); }

void CudaWork::blockCurrentStream() {
  const c10::Stream current = current_stream(stream_.device());
  end_.block(current);
  if (lent_) lent_->note_wait(current);
}

FuturePtr CudaWork::getFuture() {
  if (blocking_) with_torch_errors([&] { block(kNoTimeout); });
  const std::exception_ptr error = exception();
  if (!error) return future_of_results();
  FuturePtr failed = make_future({stream_.device()});
  failed->setError(error);
  return failed;
}

}  // namespace accl::torch_adapter
