// Stands in for this room's other sources when the build finds no nvcc.

#include "cuda/feeder.h"

#include "base/error.h"

namespace accl::cuda {

std::unique_ptr<Feeder> Feeder::open(Gates& /*gates*/) {
  fail(ErrorCode::kUnsupported,
       "this build of ACCL is host-only and cannot take a GPU buffer, because nvcc was not found "
       "when it was built; put nvcc on PATH and install ACCL again");
}

std::string toolkit_version() { return {}; }
std::string architectures() { return {}; }

}  // namespace accl::cuda
