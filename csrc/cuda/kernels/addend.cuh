#pragma once

#include "relay_kernel.h"
#include "tiles.cuh"

// A copy to the GPU that also folds in the rank's own block: see Addend.
namespace accl::cuda {

inline __device__ __noinline__ uint4 fold_words(Addend addend, uint4 first, uint4 second) {
  uint4 result{};
  with_format(addend.element, [&](auto format) {
    Lanes<decltype(format)> total{};
    total.start(first);
    total.fold_in(addend.fold, second);
    result = total.divided_by(addend.divisor);
  });
  return result;
}

__device__ __forceinline__ void fold_bytes(const RelayCopy& copy, Addend addend, unsigned thread,
                                           unsigned threads) {
  constexpr unsigned kInFlight = 3;
  const RelayCopy own = copy;
  const auto bytes = static_cast<unsigned>(own.bytes);
  const unsigned stride = threads * kWord;
  for (unsigned first = thread * kWord; first < bytes; first += kInFlight * stride) {
    uint4 arrived[kInFlight];
    uint4 kept[kInFlight];
#pragma unroll
    for (unsigned i = 0; i < kInFlight; ++i) {
      const unsigned at = first + i * stride;
      if (at >= bytes) continue;
      arrived[i] = load_up_to(own.source + at, bytes - at);
      kept[i] = load_up_to(own.target + addend.shift + at, bytes - at);
    }
#pragma unroll
    for (unsigned i = 0; i < kInFlight; ++i) {
      const unsigned at = first + i * stride;
      if (at < bytes)
        store_up_to(own.target + at, bytes - at, fold_words(addend, arrived[i], kept[i]));
    }
  }
}

// In place of a copy engine's copy.
extern "C" __global__ void __launch_bounds__(kFoldThreads)
    accl_fold(const __grid_constant__ FoldArguments arguments) {
  fold_bytes(arguments.copy, arguments.addend, blockIdx.x * kFoldThreads + threadIdx.x,
             gridDim.x * kFoldThreads);
}

}  // namespace accl::cuda
