#pragma once

#include <csetjmp>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace sim {

// A stack on which the scheduler's thread runs one GPU thread at a time.
class Fiber {
 public:
  // Each resume() of a fiber that is not in the middle of `body` calls it anew.
  explicit Fiber(void (*body)());

  void resume();
  // From inside: returns from resume().
  void suspend();

  bool holds(std::uintptr_t address) const {
    return address - reinterpret_cast<std::uintptr_t>(stack_.get()) < kStackBytes;
  }

 private:
  // Not a power of two, or the tops of all stacks would compete for a few lines of the cache.
  static constexpr std::size_t kStackBytes = 32768 + 320;

  static void enter();

  void (*body_)();
  std::unique_ptr<std::byte[]> stack_;
  bool started_ = false;
  std::jmp_buf place_{};
};

}  // namespace sim
