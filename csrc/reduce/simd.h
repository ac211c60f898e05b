#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "reduce/reduce.h"

// The instruction sets one at a time, so that tests can compare them.
namespace accl::reduce {

enum class Simd : std::uint8_t { kPortable, kAvx2, kAvx512 };

// As ACCL_SIMD spells it.
std::string_view name_of(Simd simd);
// What this CPU can run, narrowest first.
std::vector<Simd> available_simd();

void combine(const Job& job, Simd simd);
void scale(DataType type, const std::byte* input, std::byte* output, std::size_t count,
           Factor factor, Simd simd);

}  // namespace accl::reduce
