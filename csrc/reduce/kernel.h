#pragma once

#include <cstddef>
#include <cstdint>

#include "accl/types.h"

// What the dispatcher and the kernels share. It is plain data on purpose: a function that a file
// built for AVX had in common with another file could be the copy that the linker keeps.
namespace accl::reduce {

enum class Finish : std::uint8_t { kNone, kDivide, kMultiply };

struct Task {
  const std::byte* const* inputs;
  std::size_t input_count;
  std::byte* output;
  std::size_t bytes;
  // What a sum does to its total before rounding it. Integer kernels cannot divide.
  Finish finish = Finish::kNone;
  double real_operand = 1.0;
  std::uint64_t integer_operand = 1;
  float* error = nullptr;  // These two are a Job's.
  float stale_above = 0;
};

using Kernel = void (*)(const Task&);

// Null where vectors do not serve the pair, or it has no meaning. A complex sum is the sum of its
// real and imaginary parts, and kAverage and kPremulSum are kSum with a Finish.
struct KernelTable {
  Kernel at[kDataTypeCount][kReduceOpCount];
  // Sums of float32, by how the inputs and the output are stored.
  Kernel narrow[kCompressionCount][kCompressionCount];
};

extern const KernelTable kPortableKernels;
#ifdef __x86_64__
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
#endif

// The two reductions that all instruction sets leave to scalar code.
void average_integers(DataType type, const Task& task, std::int64_t divisor, bool wraps);
void multiply_complex(DataType type, const Task& task);

}  // namespace accl::reduce
