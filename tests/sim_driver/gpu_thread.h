#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

// What kernels and the simulator know of each other. The functions are for a GPU thread to call.
namespace sim {

struct Kernel {
  std::string_view name;
  std::size_t argument_bytes;
  void (*run)(const void* arguments);
};

// The product's.
extern const std::span<const Kernel> kKernels;

struct Position {
  unsigned thread;
  unsigned threads;
  unsigned block;
  unsigned blocks;
};

// A thread's own never changes, so it may be read once.
__attribute__((const)) Position position();

// Both return whether `vote` was true for all. A count of zero stands for the whole block.
bool sync_threads(unsigned barrier, unsigned count, bool vote);
bool sync_warp(bool vote);

// The thread waits for something that only others can do.
void spin();
// As spin(), if the thread's last poll was of the same word.
void poll(const void* word);

std::uint64_t clock_ns();
void fence();
[[noreturn]] void trap();

enum class Access : std::uint8_t { kRead, kWrite };
// Faults unless the thread's GPU may touch that memory.
void check_access(Access access, const void* address, std::size_t bytes, std::size_t alignment);

}  // namespace sim
