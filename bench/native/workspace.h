#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "device.h"
#include "job.h"
#include "library.h"

namespace accl::bench {

// One rank's two allocations: what goes in them before a call, and what must be there after it.
class Workspace {
 public:
  Workspace(const Job& job, int thread, Device& device);

  std::array<Buffer, 2> allocations() const { return allocations_; }
  Arguments arguments(const Trial& trial) const;
  // Poisons the output and writes the input. `shift` moves every pattern along, so that what an
  // earlier call left in a library's staging is not the right answer.
  void fill(const Trial& trial, std::size_t shift);
  std::size_t count_wrong(const Trial& trial, std::size_t shift);

 private:
  // One period of a row, from element `phase` on.
  std::vector<std::byte> period(const Trial& trial, std::size_t row, std::size_t phase) const;
  std::size_t count_differing(const std::byte* data, std::size_t count, std::size_t element,
                              std::span<const std::byte> period);

  const Job& job_;
  int thread_;
  Device& device_;
  std::byte* input_ = nullptr;
  std::byte* output_ = nullptr;
  std::array<Buffer, 2> allocations_;
};

}  // namespace accl::bench
