#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace accl {

enum class Simd : std::uint8_t { kPortable, kAvx2, kAvx512 };

// As ACCL_SIMD spells it.
std::string_view name_of(Simd simd);
// What this CPU can run, narrowest first.
std::vector<Simd> available_simd();
// The widest of those that ACCL_SIMD allows.
Simd chosen_simd();

}  // namespace accl
