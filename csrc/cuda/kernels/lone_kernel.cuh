#pragma once

#include "primitives.cuh"
#include "sync_flags.h"

// What the kernels share that run a call without the CPU. Their `Arguments` all have `sync_flags`,
// `state`, `timeout_ns`, `call` and `checks_abort`.
namespace accl::cuda {

template <typename Arguments>
__device__ volatile SyncFlags& sync_flags_of(const Arguments& arguments) {
  return *reinterpret_cast<SyncFlags*>(arguments.sync_flags);
}

template <typename Arguments>
__device__ volatile KernelState& state_of(const Arguments& arguments) {
  return *reinterpret_cast<KernelState*>(arguments.state);
}

// Spins until `ready`, and returns false if the CPU aborts the group first. The bound is for a CPU
// side that has stopped, and ends in a fault, never in a wrong result.
template <typename Arguments, typename Ready>
__device__ bool spin_until(const Arguments& arguments, bool heeds_abort, const Ready& ready) {
  constexpr unsigned kSpinsPerLook = 256;  // A look crosses the bus.
  std::uint64_t start = 0;
  for (unsigned spins = 1; !ready(); ++spins) {
    if (spins % kSpinsPerLook != 0) continue;
    if (heeds_abort && sync_flags_of(arguments).aborted != 0) return false;
    if (start == 0) start = now_ns();
    if (now_ns() > start + arguments.timeout_ns) __trap();
  }
  return true;
}

// What the state held when the kernel began. One thread of a block reads it for all, since reads of
// one word of host memory wait for each other, each for a round trip.
struct Start {
  std::uint32_t logged;
  std::uint32_t line;
  std::uint32_t lap;
  // An earlier call has left garbage, which later calls must not pass on.
  bool has_lost_a_call;
};

template <typename Arguments>
__device__ Start read_start(const Arguments& arguments, Start& shared) {
  if (threadIdx.x == 0) {
    // It is enough for the first block to ask, since no peer's kernel ends without it.
    const bool asks = arguments.checks_abort && blockIdx.x == 0;
    const std::uint32_t aborted = asks ? sync_flags_of(arguments).aborted : 0;
    const uint4 state = load_fresh(arguments.state);
    shared = {state.x, state.y, state.z, (state.w | aborted) != 0};
  }
  __syncthreads();
  return shared;
}

// These three run on one thread of a block.
template <typename Arguments>
__device__ void log_start(const Arguments& arguments, std::uint32_t logged) {
  volatile SyncFlags& sync_flags = sync_flags_of(arguments);
  if (logged - state_of(arguments).taken >= kLogEntries) {
    spin_until(arguments, false, [&] { return logged - sync_flags.log_taken < kLogEntries; });
    state_of(arguments).taken = sync_flags.log_taken;
  }
  sync_flags.log[logged % kLogEntries] = arguments.call;
}

// Once the block's threads have all done.
template <typename Arguments>
__device__ bool is_last_block(const Arguments& arguments) {
  if (gridDim.x == 1) return true;
  __threadfence();
  return atomicInc(&reinterpret_cast<KernelState*>(arguments.state)->ended_blocks, gridDim.x - 1) ==
         gridDim.x - 1;
}

template <typename Arguments>
__device__ void log_end(const Arguments& arguments, std::uint32_t logged) {
  state_of(arguments).logged = logged + 1;
  __threadfence();
  sync_flags_of(arguments).log_ended = logged + 1;
}

}  // namespace accl::cuda
