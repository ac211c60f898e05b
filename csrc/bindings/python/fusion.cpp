#include "fusion.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <string>

#include "arguments.h"

namespace accl::python {

Fusion::Fusion(std::span<const Sides> arrays, std::size_t most_bytes) {
  std::map<DataType, std::vector<Sides>> short_ones;
  for (const Sides& array : arrays) {
    (array.input.bytes() <= most_bytes ? short_ones[array.input.type] : calls_).push_back(array);
  }
  for (const auto& [type, alike] : short_ones) {
    if (alike.size() == 1) {
      calls_.push_back(alike.front());
    } else {
      pack(alike);
    }
  }
}

void Fusion::pack(std::span<const Sides> arrays) {
  Buffer whole{.type = arrays.front().input.type};
  for (const Sides& array : arrays) whole.count += array.input.count;
  // NOLINTNEXTLINE(*-c-arrays)
  std::byte* next = packs_.emplace_back(new std::byte[whole.bytes()]).get();
  whole.data = next;
  calls_.push_back({whole, whole});
  for (const auto& [input, output] : arrays) {
    if (input.data != nullptr) std::memcpy(next, input.data, input.bytes());
    if (output.data != nullptr) pieces_.push_back({output, next});
    next += input.bytes();
  }
}

void Fusion::copy_out() const {
  for (const auto& [output, packed] : pieces_) std::memcpy(output.data, packed, output.bytes());
}

void check_apart(std::span<const Sides> arrays) {
  struct Extent {
    const std::byte* begin;
    const std::byte* end;
    std::size_t index;
    bool is_written;
  };
  std::vector<Extent> extents;
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const auto add = [&](const Buffer& buffer, bool is_written) {
      const auto* begin = static_cast<const std::byte*>(buffer.data);
      if (begin == nullptr || buffer.count == 0) return;
      extents.push_back({begin, begin + buffer.bytes(), index, is_written});
    };
    add(arrays[index].output, true);
    if (arrays[index].input.data != arrays[index].output.data) add(arrays[index].input, false);
  }
  std::ranges::sort(extents, {}, &Extent::begin);
  const Extent* furthest = nullptr;
  const Extent* furthest_written = nullptr;
  for (const Extent& extent : extents) {
    const Extent* rival = extent.is_written ? furthest : furthest_written;
    if (rival != nullptr && rival->end > extent.begin) {
      refuse("entries " + std::to_string(std::min(rival->index, extent.index)) + " and " +
             std::to_string(std::max(rival->index, extent.index)) +
             " overlap, and the call writes to one of them");
    }
    if (furthest == nullptr || extent.end > furthest->end) furthest = &extent;
    if (extent.is_written) furthest_written = &extent;
  }
}

}  // namespace accl::python
