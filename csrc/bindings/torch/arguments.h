#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "accl/types.h"
#include "work.h"

// Checks on the shape of torch's argument lists. They throw c10::Error.
namespace accl::torch_adapter {

// Torch's lists date from when one rank could drive several GPUs.
template <typename Item>
const Item& only(const std::vector<Item>& items) {
  TORCH_CHECK(items.size() == 1, "a rank passes one tensor or one list, not ", items.size());
  return items.front();
}

template <typename Item>
const std::vector<Item>& one_per_rank(const std::vector<Item>& items, int size, const char* what) {
  TORCH_CHECK(std::ssize(items) == size, "the ", what, " list has ", items.size(),
              " entries, but the group has ", size, " ranks");
  return items;
}

inline void check_pairs(const Tensors& outputs, const Tensors& inputs) {
  TORCH_CHECK(outputs.size() == inputs.size(), "there are ", inputs.size(), " inputs but ",
              outputs.size(), " outputs");
}

inline int checked_root(std::int64_t root, int size) {
  TORCH_CHECK(root >= 0 && root < size, "root ", root, " is out of range for a group of ", size,
              " ranks");
  return static_cast<int>(root);
}

inline void check_same_type(const at::Tensor& output, const at::Tensor& input) {
  TORCH_CHECK(output.scalar_type() == input.scalar_type(), "the input is of type ",
              input.scalar_type(), ", but the output of type ", output.scalar_type());
}

// `whole` must hold a `block` for each of `count` ranks.
inline void check_blocks(const at::Tensor& whole, const at::Tensor& block, int count,
                         const char* what) {
  TORCH_CHECK(whole.numel() == block.numel() * count, "the ", what, " has ", whole.numel(),
              " elements, but needs ", block.numel() * count);
}

inline bool are_even(const std::vector<Buffer>& blocks) {
  return std::ranges::all_of(
      blocks, [&](const Buffer& block) { return block.count == blocks.front().count; });
}

inline Tensors flattened(const std::vector<Tensors>& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

}  // namespace accl::torch_adapter
