#include "accl/info.h"

#include "cuda/driver/facts.h"
#include "reduce/reduce.h"

namespace accl {

BuildInfo build_info() {
#ifdef __clang__
  const char* compiler = "Clang " __clang_version__;
#else
  const char* compiler = "GCC " __VERSION__;
#endif
  return {ACCL_VERSION, compiler, cuda::toolkit_version(), cuda::architectures(),
          std::string(reduce::simd_name())};
}

}  // namespace accl
