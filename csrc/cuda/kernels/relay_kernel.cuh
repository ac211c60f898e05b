// For a small call of one slice: one block copies the input to its slot, waits for the CPU, and
// copies the result back. Unlike the stage kernel, it need not wait for a list before it starts.

#pragma once

#include "addend.cuh"
#include "primitives.cuh"
#include "relay_kernel.h"

namespace accl::cuda {
namespace {

constexpr unsigned kLoadsInFlight = 6;

// Copies whole Words among `threads` threads, and returns the bytes that they cover. Several loads
// are in flight before the first store, to hide the bus's latency.
template <typename Word>
__device__ std::uint32_t copy_words(const RelayCopy& copy, std::uint32_t from, unsigned thread,
                                    unsigned threads) {
  const auto* source = reinterpret_cast<const Word*>(copy.source + from);
  auto* target = reinterpret_cast<Word*>(copy.target + from);
  const unsigned count = (static_cast<std::uint32_t>(copy.bytes) - from) / sizeof(Word);
  for (unsigned first = thread; first < count; first += kLoadsInFlight * threads) {
    Word held[kLoadsInFlight];
#pragma unroll
    for (unsigned i = 0; i < kLoadsInFlight; ++i) {
      // Not from the cache: the CPU wrote these while the kernel ran.
      if (first + i * threads < count) held[i] = __ldcv(source + first + i * threads);
    }
#pragma unroll
    for (unsigned i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * threads < count) target[first + i * threads] = held[i];
    }
  }
  return from + count * sizeof(Word);
}

__device__ __forceinline__ void copy_bytes(const RelayCopy& copy, unsigned thread,
                                           unsigned threads) {
  const RelayCopy own = copy;
  const std::uint64_t alignment = own.source | own.target;
  std::uint32_t done = 0;
  if (alignment % 16 == 0) done = copy_words<uint4>(own, done, thread, threads);
  if (alignment % 4 == 0) done = copy_words<unsigned>(own, done, thread, threads);
  copy_words<unsigned char>(own, done, thread, threads);
}

__device__ __forceinline__ void copy_or_fold(const RelayCopy& copy, const Addend& addend,
                                             bool comes_in, unsigned thread, unsigned threads) {
  if (comes_in && addend.divisor != 0) return fold_bytes(copy, addend, thread, threads);
  copy_bytes(copy, thread, threads);
}

// The warps that copy one way. All of their threads call each method.
struct CopyWarps {
  unsigned thread;
  unsigned threads;
  unsigned barrier;

  __device__ void meet() const { sync_barrier(barrier, threads); }

  // The CPU opens every flag even when a call fails. The bound is for a CPU side that has stopped,
  // and ends in a fault, never in a wrong result.
  template <typename Open>
  __device__ void await(std::uint64_t timeout_ns, const Open& is_open) const {
    if (thread == 0) {
      const std::uint64_t start = now_ns();
      while (!is_open()) {
        if (now_ns() > start + timeout_ns) __trap();
      }
      __threadfence_system();
    }
    meet();
  }

  // Each copy has its own warps, so that small ones wait for the bus together.
  __device__ void copy(const RelayCopy* batch, unsigned count, const Addend& addend,
                       bool comes_in) const {
    if (count == 0) return;
    const unsigned each = threads / kWarp / count * kWarp;
    if (thread / each >= count) return;
    copy_or_fold(batch[thread / each], addend, comes_in, thread % each, each);
  }

  __device__ void publish(volatile std::uint32_t& word) const {
    meet();
    if (thread == 0) {
      __threadfence_system();
      word = 1;
    }
  }
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kRelayThreads)
    accl_relay(const __grid_constant__ RelayArguments arguments) {
  volatile SyncFlags& sync_flags = *arguments.sync_flags;
  const CopyWarps warps{threadIdx.x, kRelayThreads, 0};
  warps.await(arguments.timeout_ns, [&] { return sync_flags.holder == 0; });
  if (threadIdx.x == 0) sync_flags.holder = arguments.call;
  warps.copy(arguments.copies, arguments.copies_out, arguments.addend, false);
  warps.publish(sync_flags.copied_out[0]);
  warps.await(arguments.timeout_ns, [&] { return sync_flags.may_copy_in != 0; });
  warps.copy(arguments.copies + arguments.copies_out, arguments.copies_in, arguments.addend, true);
  warps.publish(sync_flags.copied_in[0]);
}

}  // namespace accl::cuda
