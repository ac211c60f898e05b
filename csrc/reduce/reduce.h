#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "accl/types.h"

// Elementwise arithmetic on host memory. Every instruction set gives the same bits.
namespace accl::reduce {

struct Job {
  DataType type = DataType::kFloat32;
  // kAverage and kPremulSum add, as kSum does: their scaling is `divisor` and scale().
  ReduceOp op = ReduceOp::kSum;
  // One or more arrays, at any alignment, folded from first to last. 16- and 8-bit floats are
  // folded in fp32 and rounded once.
  std::span<const std::byte* const> inputs;
  std::byte* output = nullptr;  // May be exactly one of the inputs.
  std::size_t count = 0;
  // For kAverage: divides the total before it is rounded. Integers are then added without
  // overflow, and the quotient is truncated.
  double divisor = 1.0;
  bool wraps = false;  // Lets those integers overflow before the division.
  // For a sum or an average of float32, how the inputs and the output are stored (base/narrow.h).
  Compression from = Compression::kNone;
  Compression to = Compression::kNone;
  // Error feedback for a narrow output: a float for each element, in the units of the undivided
  // sum. Wide inputs take it into their total. What the output's rounding loses is then added to
  // it, unless that is not finite.
  float* error = nullptr;
  // A run's error is dropped instead of taken if it exceeds this share of the run's largest value.
  float stale_above = 0;
};

void combine(const Job& job);

// An integer type's factor modulo 2^64, which is all that a wrapping product depends on. Throws
// unless it is a whole number that fits in 64 bits.
std::uint64_t wrapped(Factor factor);

// output = input * factor, rounded once. The two may be the same array. As in torch, the factor
// of a float type is first rounded to the type that it is folded in.
void scale(DataType type, const std::byte* input, std::byte* output, std::size_t count,
           Factor factor);

// The instruction set in use: the widest that the CPU has and ACCL_SIMD allows.
std::string_view simd_name();

}  // namespace accl::reduce
