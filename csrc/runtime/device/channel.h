#pragma once

#include <memory>
#include <mutex>

#include "cuda/staging/stream_launcher.h"
#include "runtime/device/device_queue.h"
#include "transport/shm/arena.h"

namespace accl::runtime {

// What carries CUDA calls in one order: the sync flags and pinned slots of an arena, the launcher
// that puts calls on streams, and the queue that serves them when the streams get there.
class Channel {
 public:
  explicit Channel(const transport::Arena& arena)
      : flags_(*reinterpret_cast<cuda::SyncFlags*>(arena.pinned().data())), queue_(flags_) {}

  cuda::SyncFlags& flags() const { return flags_; }
  DeviceQueue& queue() { return queue_; }
  const DeviceQueue& queue() const { return queue_; }

  // Calls `action` with the launcher, under the mutex, and with the device current.
  template <typename Action>
  auto with_gpu(int device, const Action& action) {
    const std::scoped_lock lock(mutex);
    if (!launcher) launcher = cuda::StreamLauncher::open(flags_);
    const auto scope = launcher->enter(device);
    return action(*launcher);
  }

  // The rest is for callers' threads, under the mutex.
  std::mutex mutex;
  std::unique_ptr<cuda::StreamLauncher> launcher;
  bool has_gpu_direct = false;

  // A graph keeps its number, which eager calls must not come round to. Zero is no call's.
  std::uint32_t number_call(bool captured) {
    return captured ? 2 * ++captured_ : (2 * eager_++) + 1;
  }

 private:
  cuda::SyncFlags& flags_;
  DeviceQueue queue_;
  std::uint32_t eager_ = 0;
  std::uint32_t captured_ = 0;
};

}  // namespace accl::runtime
