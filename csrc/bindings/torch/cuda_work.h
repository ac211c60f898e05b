#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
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

// The stream of a group's asynchronous calls on one device, or of those with one peer.
class SideStream {
 public:
  explicit SideStream(c10::Device device);

  // Has the next call's stream wait for what `caller` holds now, and returns it. The core orders
  // calls that touch memory only there, so two such in a row get different streams if they should
  // overlap.
  c10::Stream fork(const c10::Stream& caller, bool overlaps);
  // Once such a call has been enqueued.
  void let_next_overlap() { may_switch_ = true; }
  std::vector<c10::Stream> streams() const;
  // One that runs no call, for a future that is asked for after later calls. It is taken once,
  // since torch's pool soon comes round to streams that other calls are holding up.
  c10::Stream for_late_futures() const;
  // How many calls it has been given.
  std::uint64_t calls() const { return calls_; }

 private:
  mutable std::mutex mutex_;
  c10::Stream stream_;
  std::optional<c10::Stream> other_;
  mutable std::optional<c10::Stream> for_late_futures_;
  std::atomic<bool> may_switch_ = false;
  c10::Event inputs_ready_{c10::kCUDA};
  std::atomic<std::uint64_t> calls_ = 0;
};

// Memory that a side stream is using. If the stream that it came from waits for the call, it is
// free for reuse from then on. Otherwise the allocator is told, and holds it until the call is
// seen to be over, which makes it reserve more.
class LentMemory {
 public:
  LentMemory(const c10::Stream& owner, const c10::Stream& user) : owner_(owner), user_(user) {}
  LentMemory(const LentMemory&) = delete;
  LentMemory& operator=(const LentMemory&) = delete;
  ~LentMemory();

  void add(const c10::Storage& storage) { storages_.push_back(storage); }
  // After that stream has been made to wait for the call.
  void note_wait(const c10::Stream& waiting);

 private:
  c10::Stream owner_;
  c10::Stream user_;
  std::mutex mutex_;
  std::vector<c10::Storage> storages_;
};

// A call on CUDA tensors. Waiting for it orders the current stream, and blocks the thread only
// with a timeout or when `blocking`.
class CudaWork final : public TorchWork {
 public:
  // The call is all that `stream` holds now. `side`, whose stream that is, and `lent` may be null.
  CudaWork(int rank, c10d::OpType type, std::vector<accl::Work> works, Tensors results,
           const c10::Stream& stream, std::shared_ptr<const SideStream> side,
           std::unique_ptr<LentMemory> lent, bool blocking);

  bool isCompleted() override;
  void blockCurrentStream() override;
  FuturePtr getFuture() override;
  Tensors result() override { return results(); }
  bool blocks() const override { return blocking_; }
  void hand_over() override { blockCurrentStream(); }

 private:
  FuturePtr future_of_results();

  const c10::Stream stream_;
  const std::shared_ptr<const SideStream> side_;
  const std::uint64_t side_calls_;
  const std::unique_ptr<LentMemory> lent_;
  const bool blocking_;
  c10::Event end_{c10::kCUDA};
  std::once_flag made_future_;  // Few callers ask for one, and it costs as much as the call.
  FuturePtr results_future_;
};

}  // namespace accl::torch_adapter
