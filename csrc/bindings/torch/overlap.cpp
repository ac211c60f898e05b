#include "overlap.h"

#include <algorithm>

#include "convert.h"

namespace accl::torch_adapter {

Extent Extent::of(const at::Tensor& tensor) {
  check_tensor(tensor);
  if (tensor.numel() == 0) return {};
  std::int64_t elements = 1;
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    elements += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  const auto begin = reinterpret_cast<std::uintptr_t>(tensor.data_ptr());
  return {begin, begin + (elements * tensor.element_size())};
}

Extent Extent::block(int index, int count) const {
  const std::uintptr_t bytes = (end - begin) / count;
  return {begin + (index * bytes), begin + ((index + 1) * bytes)};
}

bool Extent::clashes(const Extent& other, const Extent& in_place) const {
  return other != in_place && begin < other.end && other.begin < end;
}

Extents::Extents(const Tensors& tensors) {
  merged_.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) merged_.push_back(Extent::of(tensor));
  std::ranges::sort(merged_);
  std::size_t kept = 0;
  for (const Extent& next : merged_) {
    if (kept != 0 && next.begin < merged_[kept - 1].end) {
      overlap_each_other_ = true;
      merged_[kept - 1].end = std::max(merged_[kept - 1].end, next.end);
    } else {
      merged_[kept++] = next;
    }
  }
  merged_.resize(kept);
}

bool Extents::clashes(const Extent& other, const Extent& in_place) const {
  const auto first = std::ranges::upper_bound(merged_, other.begin, {}, &Extent::end);
  return first != merged_.end() && first->clashes(other, in_place);
}

bool clashes_with_blocks(const at::Tensor& output, const Tensors& blocks, int own) {
  const Extent written = Extent::of(output);
  for (int index = 0; index < std::ssize(blocks); ++index) {
    if (written.clashes(Extent::of(blocks[index]), index == own ? written : Extent())) return true;
  }
  return false;
}

}  // namespace accl::torch_adapter
