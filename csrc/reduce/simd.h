#pragma once

#include "base/simd.h"
#include "reduce/reduce.h"

// The instruction sets one at a time, so that tests can compare them.
namespace accl::reduce {

void combine(const Job& job, Simd simd);
void scale(DataType type, const std::byte* input, std::byte* output, std::size_t count,
           Factor factor, Simd simd);

}  // namespace accl::reduce
