#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "accl/export.h"

namespace accl {

// What this rank's roundings have kept out of the results of one repeated, compressed reduction.
// Each call adds it to its sum, and leaves its own in its place. A rank's values mean nothing
// alone: their total over the ranks is what the sums so far are short of.
//
// It is host memory, also for CUDA calls, since the CPU does the rounding. A page that this rank
// never rounds takes no memory.
class ACCL_API ErrorFeedback {
 public:
  // For an input of `count` elements, over all its blocks. It starts as zeros.
  explicit ErrorFeedback(std::size_t count);

  // To save or restore, while no call that uses it is pending.
  std::span<float> values() const { return {values_.get(), count_}; }

 private:
  std::unique_ptr<float, void (*)(void*)> values_;
  std::size_t count_;
};

}  // namespace accl
