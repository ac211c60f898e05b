#pragma once

#include <cstddef>
#include <cstdint>

#include "context.h"

namespace sim {

// Memory that CUDA knows.
struct Region {
  enum class Kind : std::uint8_t { kDevice, kImported, kPinned };

  // The one that holds `address`, or null.
  static const Region* at(std::uintptr_t address);

  bool holds(std::uintptr_t address, std::size_t size) const {
    return address - start < bytes && size <= bytes - (address - start);
  }
  bool is_open_to_kernels_of(const Context& other) const;

  Kind kind = Kind::kDevice;
  std::uintptr_t start = 0;
  std::size_t bytes = 0;
  const Context* context = nullptr;  // That allocated, imported or pinned it.
  int gpu = 0;                       // Where it is, unless it is pinned.
  int file = -1;                     // Behind device memory, for other processes to open.
  std::uint64_t identity = 0;        // That file's inode.
  int references = 1;
};

// Rises whenever a region goes.
std::uint64_t unmappings();

// Device memory has a protection key, so any other thread that touches it gets SIGSEGV.
void open_device_memory_to_this_thread();

}  // namespace sim
