// The one-kernel path: one block copies a small call's input to its slot, waits for the CPU, and
// copies the result back. It replaces six stream operations, each of which costs as much to
// enqueue.

#pragma once

#include "primitives.cuh"
#include "relay_kernel.h"

namespace accl::cuda {
namespace {

// The CPU opens every gate even when a call fails. The bound is for a CPU side that has stopped,
// and ends in a fault, never in a wrong result.
__device__ void await(const volatile std::uint32_t& word, std::uint32_t value,
                      std::uint64_t patience_ns) {
  if (threadIdx.x == 0) {
    const std::uint64_t start = now_ns();
    while (word != value) {
      if (now_ns() > start + patience_ns) __trap();
    }
    __threadfence_system();
  }
  __syncthreads();
}

__device__ void publish(volatile std::uint32_t& word) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    word = 1;
  }
}

// Copies whole Words among `threads` threads, and returns the bytes that they cover. Several loads
// are in flight before the first store, to hide the bus's latency.
template <typename Word>
__device__ std::uint32_t copy_words(const RelayCopy& copy, std::uint32_t from, unsigned thread,
                                    unsigned threads) {
  constexpr unsigned kDepth = 4;
  const auto* source = reinterpret_cast<const Word*>(copy.source + from);
  auto* target = reinterpret_cast<Word*>(copy.target + from);
  const unsigned count = (static_cast<std::uint32_t>(copy.bytes) - from) / sizeof(Word);
  for (unsigned first = thread; first < count; first += kDepth * threads) {
    Word held[kDepth];
#pragma unroll
    for (unsigned i = 0; i < kDepth; ++i) {
      // Not from the cache: the CPU wrote these while the kernel ran.
      if (first + i * threads < count) held[i] = __ldcv(source + first + i * threads);
    }
#pragma unroll
    for (unsigned i = 0; i < kDepth; ++i) {
      if (first + i * threads < count) target[first + i * threads] = held[i];
    }
  }
  return from + count * sizeof(Word);
}

// Each copy has its own warps, so that small ones wait for the bus together.
__device__ void run(const RelayBatch& batch) {
  if (batch.count == 0) return;
  const unsigned threads = kRelayThreads / 32 / static_cast<unsigned>(batch.count) * 32;
  if (threadIdx.x / threads >= batch.count) return;
  const RelayCopy copy = batch.copies[threadIdx.x / threads];
  const unsigned thread = threadIdx.x % threads;
  const std::uint64_t alignment = copy.source | copy.target;
  std::uint32_t done = 0;
  if (alignment % 16 == 0) done = copy_words<uint4>(copy, done, thread, threads);
  if (alignment % 4 == 0) done = copy_words<unsigned>(copy, done, thread, threads);
  copy_words<unsigned char>(copy, done, thread, threads);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kRelayThreads)
    accl_relay(const __grid_constant__ RelayArguments arguments) {
  volatile Gates& gates = *arguments.gates;
  await(gates.holder, 0, arguments.patience_ns);
  if (threadIdx.x == 0) gates.holder = arguments.call;
  run(arguments.out);
  publish(gates.copied_out);
  await(gates.may_copy_in, 1, arguments.patience_ns);
  run(arguments.in);
  publish(gates.copied_in);
}

}  // namespace accl::cuda
