#pragma once

#include <atomic>
#include <cstdint>

#include "transport/core/poller.h"

namespace accl::transport {

// Wakes a peer that sleeps while it waits for shared memory to change, at no cost if it is awake.
//
// The sleeper sets its word, fences, looks once more and sleeps. The writer writes, fences and
// rings. So either the sleeper sees the write or the writer sees the word.
class Doorbell {
 public:
  Doorbell(std::atomic<std::uint32_t>& asleep, Fd waker)
      : asleep_(asleep), waker_(std::move(waker)) {}

  static void fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

  void ring() const {
    if (asleep_.load(std::memory_order_relaxed) != 0 && asleep_.exchange(0) != 0) wake(waker_);
  }

 private:
  std::atomic<std::uint32_t>& asleep_;
  Fd waker_;
};

}  // namespace accl::transport
