// The product's kernels, compiled for the host. See access_hooks.cpp for how their loads and stores
// are checked. Call no inline function of the standard library here: the linker could give its
// checked copy to the rest of the driver.

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "gpu_thread.h"

// CUDA C++.

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
// Each block's copy of this section is swapped in while it runs.
#define __shared__ static __attribute__((section("sim_shared")))

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct Dimension {
  unsigned x;
};
#define threadIdx (Dimension{sim::position().thread})
#define blockDim (Dimension{sim::position().threads})
#define blockIdx (Dimension{sim::position().block})
#define gridDim (Dimension{sim::position().blocks})

inline void __syncthreads() { sim::sync_threads(0, 0, true); }
inline int __syncthreads_and(bool vote) { return sim::sync_threads(0, 0, vote); }
inline void __syncwarp() { sim::sync_warp(true); }
inline int __all_sync(unsigned /*all lanes*/, bool vote) { return sim::sync_warp(vote); }
inline void __threadfence() { sim::fence(); }
inline void __threadfence_system() { sim::fence(); }
inline void __trap() { sim::trap(); }
inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a < b ? b : a; }

template <typename Word>
Word __ldcv(const Word* address) {
  return *address;
}

// One thread of the host runs all of a GPU's, and switches only when they ask.
inline unsigned atomicInc(unsigned* word, unsigned limit) {
  const unsigned old = *word;
  *word = old >= limit ? 0 : old + 1;
  return old;
}

// In place of primitives.cuh, which is PTX.
#define ACCL_CUDA_PRIMITIVES_CUH
namespace accl::cuda {

// Every spin has a bound, and so comes here.
inline std::uint64_t now_ns() {
  sim::spin();
  return sim::clock_ns();
}

inline std::uint64_t load_acquire(const std::uint64_t& word, bool /*one_gpu*/) {
  sim::poll(&word);
  const std::uint64_t value = static_cast<const volatile std::uint64_t&>(word);
  sim::fence();
  return value;
}

inline void store_release(std::uint64_t& word, std::uint64_t value, bool /*one_gpu*/) {
  sim::fence();
  static_cast<volatile std::uint64_t&>(word) = value;
}

inline void sync_barrier(unsigned barrier, unsigned threads) {
  sim::sync_threads(barrier, threads, true);
}

__attribute__((no_sanitize("thread"))) inline uint4 load_fresh(std::uint64_t address) {
  const auto* word = reinterpret_cast<const uint4*>(address);
  sim::check_access(sim::Access::kRead, word, sizeof(uint4), alignof(uint4));
  return *word;
}

__attribute__((no_sanitize("thread"))) inline void store_word(std::uint64_t address, uint4 value) {
  auto* word = reinterpret_cast<uint4*>(address);
  sim::check_access(sim::Access::kWrite, word, sizeof(uint4), alignof(uint4));
  *word = value;
}

inline void store_line(std::uint64_t address, uint4 line) { store_word(address, line); }
inline void back_off(unsigned /*nanoseconds*/) { sim::spin(); }

inline float from_half(std::uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

inline std::uint16_t to_half(float value) {
  return __builtin_bit_cast(std::uint16_t, static_cast<_Float16>(value));
}

}  // namespace accl::cuda

#include ACCL_KERNEL_SOURCE

namespace sim {
namespace {

template <auto kFunction, typename Arguments>
constexpr Kernel describe(std::string_view name, void (*)(Arguments)) {
  return {name, sizeof(Arguments),
          [](const void* arguments) { kFunction(*static_cast<const Arguments*>(arguments)); }};
}

#define SIM_KERNEL(name) describe<accl::cuda::name>(#name, accl::cuda::name)
constexpr std::array kListed{SIM_KERNEL(accl_plan),         SIM_KERNEL(accl_store),
                             SIM_KERNEL(accl_relay),        SIM_KERNEL(accl_stage),
                             SIM_KERNEL(accl_stage_plan),   SIM_KERNEL(accl_packets),
                             SIM_KERNEL(accl_long_packets), SIM_KERNEL(accl_cut),
                             SIM_KERNEL(accl_fold),         SIM_KERNEL(accl_mailbox)};

}  // namespace

constinit const std::span<const Kernel> kKernels = kListed;

}  // namespace sim
