#include "base/simd.h"

#include <string>

#include "accl/info.h"

namespace accl {

std::string_view name_of(Simd simd) {
  return simd == Simd::kAvx512 ? "avx512" : simd == Simd::kAvx2 ? "avx2" : "portable";
}

std::vector<Simd> available_simd() {
  std::vector<Simd> available{Simd::kPortable};
#ifdef __x86_64__
  __builtin_cpu_init();
  // Some compilers cannot be asked about F16C by name, but every CPU with AVX2 has it.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi")) return available;
  available.push_back(Simd::kAvx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    available.push_back(Simd::kAvx512);
  }
#endif
  return available;
}

Simd chosen_simd() {
  static const Simd kChosen = [] {
    const std::string cap = setting("ACCL_SIMD");
    const std::vector<Simd> available = available_simd();
    for (const Simd simd : available) {
      if (name_of(simd) == cap) return simd;
    }
    return available.back();
  }();
  return kChosen;
}

}  // namespace accl
