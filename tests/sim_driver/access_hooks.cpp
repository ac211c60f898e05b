// kernels.cpp is compiled with -fsanitize=thread, for which compilers put a call before each load
// and store. ThreadSanitizer is not linked: the calls end here.

#include <cstddef>
#include <cstring>

#include "gpu_thread.h"

using sim::Access;
using sim::check_access;

// NOLINTBEGIN(bugprone-reserved-identifier)

// Clang claims no more alignment than 8.
#define SIM_HOOKS(verb, access, bytes)                               \
  void __tsan_##verb##bytes(void* address) {                         \
    check_access(access, address, bytes, (bytes) < 8 ? (bytes) : 8); \
  }                                                                  \
  void __tsan_unaligned_##verb##bytes(void* address) { check_access(access, address, bytes, 1); }
#define SIM_HOOKS_OF_SIZE(bytes) \
  SIM_HOOKS(read, Access::kRead, bytes) SIM_HOOKS(write, Access::kWrite, bytes)

extern "C" {

SIM_HOOKS_OF_SIZE(1)
SIM_HOOKS_OF_SIZE(2)
SIM_HOOKS_OF_SIZE(4)
SIM_HOOKS_OF_SIZE(8)
SIM_HOOKS_OF_SIZE(16)

void __tsan_read_range(void* address, std::size_t bytes) {
  check_access(Access::kRead, address, bytes, 1);
}

void __tsan_write_range(void* address, std::size_t bytes) {
  check_access(Access::kWrite, address, bytes, 1);
}

void* __tsan_memcpy(void* target, const void* source, std::size_t bytes) {
  check_access(Access::kRead, source, bytes, 1);
  check_access(Access::kWrite, target, bytes, 1);
  return std::memcpy(target, source, bytes);
}

void* __tsan_memset(void* target, int value, std::size_t bytes) {
  check_access(Access::kWrite, target, bytes, 1);
  return std::memset(target, value, bytes);
}

void __tsan_init() {}
void __tsan_func_entry(void* /*caller*/) {}
void __tsan_func_exit() {}

}  // extern "C"

// NOLINTEND(bugprone-reserved-identifier)
