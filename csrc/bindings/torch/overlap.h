#pragma once

#include <cstdint>
#include <vector>

#include "work.h"

// Which tensors share memory. The core takes an input that is exactly its part of the output, and
// no other overlap, so the rest go through temporary copies.
namespace accl::torch_adapter {

// From a tensor's first byte to its last.
struct Extent {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  // Throws c10::Error for a tensor that no call takes.
  static Extent of(const at::Tensor& tensor);
  // One of `count` equal blocks.
  Extent block(int index, int count) const;
  // Whether `other` overlaps this, other than by being exactly `in_place`.
  bool clashes(const Extent& other, const Extent& in_place) const;

  auto operator<=>(const Extent&) const = default;
};

// The same for a list of tensors.
class Extents {
 public:
  explicit Extents(const Tensors& tensors);

  bool overlap_each_other() const { return overlap_each_other_; }
  bool clashes(const Extent& other, const Extent& in_place = {}) const;

 private:
  std::vector<Extent> merged_;  // Sorted, and apart.
  bool overlap_each_other_ = false;
};

// Whether `output` overlaps any of `blocks`, other than by being exactly the one at `own`.
bool clashes_with_blocks(const at::Tensor& output, const Tensors& blocks, int own);

}  // namespace accl::torch_adapter
