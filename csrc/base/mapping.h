#pragma once

#include <cstddef>
#include <span>

#include "base/fd.h"

namespace accl {

// Anonymous shared memory, zeroed and paged in on first touch. It has no name in any file system,
// and its size is sealed, so that no holder can make another's accesses fault.
Fd create_shared_memory(const char* label, std::size_t bytes);

// Shared memory mapped into this process, but not into its children.
class Mapping {
 public:
  // Throws unless the memory has exactly `bytes`.
  Mapping(const Fd& memory, std::size_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }

  template <typename T>
  T& at(std::size_t offset) const {
    return *reinterpret_cast<T*>(bytes_.data() + offset);
  }

 private:
  std::span<std::byte> bytes_;
  std::uint32_t generation_ = fork_generation();
};

}  // namespace accl
