// The guard has a name so that a build of the kernels for another processor can replace this file.
#ifndef ACCL_CUDA_PRIMITIVES_CUH
#define ACCL_CUDA_PRIMITIVES_CUH

#include <cstdint>

// The instructions that C++ cannot spell.
namespace accl::cuda {

inline __device__ std::uint64_t now_ns() {
  std::uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

inline __device__ std::uint64_t load_acquire(const std::uint64_t& word, bool one_gpu) {
  std::uint64_t value = 0;
  if (one_gpu) {
    asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  } else {
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  }
  return value;
}

inline __device__ void store_release(std::uint64_t& word, std::uint64_t value, bool one_gpu) {
  if (one_gpu) {
    asm volatile("st.release.gpu.u64 [%0], %1;" : : "l"(&word), "l"(value) : "memory");
  } else {
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(&word), "l"(value) : "memory");
  }
}

// As __syncthreads, among `threads` of the block's threads.
inline __device__ void sync_barrier(unsigned barrier, unsigned threads) {
  asm volatile("barrier.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

// Never from a cache that another GPU or the CPU could have left stale.
inline __device__ uint4 load_fresh(std::uint64_t address) {
  uint4 word;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(address));
  return word;
}

inline __device__ void store_word(std::uint64_t address, uint4 word) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(address), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w));
}

// Each half is seen whole or not at all, by whoever polls it.
inline __device__ void store_line(std::uint64_t address, uint4 line) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(address), "r"(line.x), "r"(line.y), "r"(line.z), "r"(line.w));
}

// Between two polls.
inline __device__ void back_off(unsigned nanoseconds) {
  if (nanoseconds != 0) __nanosleep(nanoseconds);
}

inline __device__ float from_half(std::uint16_t bits) {
  float value = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

inline __device__ std::uint16_t to_half(float value) {
  std::uint16_t bits = 0;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

}  // namespace accl::cuda

#endif
