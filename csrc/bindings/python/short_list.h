#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <iterator>
#include <utility>
#include <vector>

namespace accl::python {

// A list whose first few items need no allocation, which would be a tenth of a short call.
template <typename Item, std::size_t kFew>
class ShortList {
 public:
  ShortList() = default;
  ShortList(const ShortList&) = default;
  ShortList(ShortList&& other) noexcept
      : few_(std::move(other.few_)),
        many_(std::move(other.many_)),
        size_(std::exchange(other.size_, 0)) {}

  void push_back(Item item) {
    if (size_ == kFew) std::ranges::move(few_, std::back_inserter(many_));
    if (size_ < kFew) {
      few_[size_] = std::move(item);
    } else {
      many_.push_back(std::move(item));
    }
    ++size_;
  }

  std::size_t size() const { return size_; }
  const Item* begin() const { return size_ <= kFew ? few_.data() : many_.data(); }
  const Item* end() const { return begin() + size_; }
  const Item& operator[](std::size_t index) const { return begin()[index]; }

 private:
  std::array<Item, kFew> few_;
  std::vector<Item> many_;
  std::size_t size_ = 0;
};

}  // namespace accl::python
