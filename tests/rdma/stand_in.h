#pragma once

#include <sys/mman.h>

#include <cstring>

#include "base/mapping.h"
#include "spy.h"

namespace accl::test {

// Memory that devices can register, but that faults if the CPU touches it, as a GPU's does.
class StandIn {
 public:
  explicit StandIn(std::size_t bytes)
      : memory_(create_shared_memory("stand-in", bytes)),
        shown_(memory_, bytes),
        real_(memory_, bytes) {
    mprotect(shown_.bytes().data(), bytes, PROT_NONE);
    const std::scoped_lock lock(spy().mutex);
    spy().untouchable.push_back(shown_.bytes().data());
  }
  StandIn(const StandIn&) = delete;
  StandIn& operator=(const StandIn&) = delete;
  ~StandIn() {
    const std::scoped_lock lock(spy().mutex);
    std::erase(spy().untouchable, shown_.bytes().data());
  }

  std::span<std::byte> bytes() const { return shown_.bytes(); }
  // As a GPU copies: either end may be in this memory.
  void copy(void* target, const void* source, std::size_t bytes) const {
    std::memcpy(reachable(target), reachable(source), bytes);
  }

 private:
  void* reachable(const void* address) const {
    const auto offset = reinterpret_cast<std::uintptr_t>(address) -
                        reinterpret_cast<std::uintptr_t>(bytes().data());
    return offset < bytes().size() ? &real_.bytes()[offset] : const_cast<void*>(address);
  }

  Fd memory_;
  Mapping shown_;
  Mapping real_;
};

}  // namespace accl::test
