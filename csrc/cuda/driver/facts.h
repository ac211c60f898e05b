#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace accl::cuda {

struct GpuFacts {
  std::uint64_t id = 0;  // Tells GPUs apart, across processes. Not zero.
  int multiprocessors = 0;
  std::array<char, 20> bus{};  // As "0000:07:00.0".
  std::array<char, 64> name{};
};

// The toolkit's version and the architectures built for. Both are empty in a host-only build.
std::string toolkit_version();
std::string architectures();

}  // namespace accl::cuda
