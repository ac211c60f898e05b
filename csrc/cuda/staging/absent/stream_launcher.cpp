// Stands in for this module's other sources when the build finds no nvcc.

#include "cuda/staging/stream_launcher.h"

#include "base/error.h"

namespace accl::cuda {

std::unique_ptr<StreamLauncher> StreamLauncher::open() {
  fail(ErrorCode::kUnsupported,
       "this build of ACCL is host-only and cannot take a GPU buffer, because nvcc was not found "
       "when it was built; put nvcc on PATH and install ACCL again");
}

}  // namespace accl::cuda
