// Stands in for this module's other sources when the build finds no nvcc.

#include "cuda/driver/facts.h"

namespace accl::cuda {

std::string toolkit_version() { return {}; }
std::string architectures() { return {}; }

}  // namespace accl::cuda
