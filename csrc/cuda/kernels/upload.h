#pragma once

#include <cstdint>
#include <span>

namespace accl::cuda {

// Words for a stream to write to GPU memory before a call.
struct Upload {
  std::uint64_t target = 0;
  std::span<const std::uint64_t> words;
};

}  // namespace accl::cuda
