#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/error.h"

// Records as they travel between ranks: plain values in memory order, and counted strings.
namespace accl {

static_assert(std::endian::native == std::endian::little);

// Padding would leak uninitialized bytes.
template <typename T>
concept WireValue = std::has_unique_object_representations_v<T>;

template <WireValue T>
std::span<const std::byte> bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

template <WireValue T>
std::span<std::byte> writable_bytes_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

class WireWriter {
 public:
  template <WireValue T>
  WireWriter& put(const T& value) {
    return append(bytes_of(value));
  }
  WireWriter& put_text(std::string_view text) {
    return put(static_cast<std::uint32_t>(text.size())).append(std::as_bytes(std::span(text)));
  }
  // Two bytes each, so that all of the largest group's fit in a control note.
  WireWriter& put_ranks(std::span<const int> ranks) {
    put(static_cast<std::uint32_t>(ranks.size()));
    for (const int rank : ranks) put(static_cast<std::uint16_t>(rank));
    return *this;
  }
  WireWriter& put_error(const Error& error) {
    constexpr std::size_t kMostTextBytes = 8192;
    put(static_cast<std::uint32_t>(error.code()));
    return put_text(shortened(error.what(), kMostTextBytes)).put_ranks(error.ranks());
  }
  WireWriter& append(std::span<const std::byte> bytes) {
    bytes_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    return *this;
  }

  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(bytes_)); }

 private:
  std::string bytes_;
};

// Throws kMismatch rather than read past the end.
class WireReader {
 public:
  explicit WireReader(std::span<const std::byte> bytes) : rest_(bytes) {}

  template <WireValue T>
  T get() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  std::string get_text() {
    const std::span<const std::byte> text = take(get<std::uint32_t>());
    return {reinterpret_cast<const char*>(text.data()), text.size()};
  }
  // A number that must be below `limit`: a count, a rank or an enumerator.
  std::uint32_t get_below(std::size_t limit) {
    const auto value = get<std::uint32_t>();
    if (value >= limit) fail(ErrorCode::kMismatch, "a peer sent a number that is out of range");
    return value;
  }
  // Ranks of a group of `size`.
  std::vector<int> get_ranks(int size) {
    std::vector<int> ranks(get_below(static_cast<std::size_t>(size) + 1));
    for (int& rank : ranks) {
      rank = get<std::uint16_t>();
      if (rank >= size) fail(ErrorCode::kMismatch, "a peer named a rank that is out of range");
    }
    return ranks;
  }
  Error get_error(int size) {
    const auto code = get_below(static_cast<std::size_t>(ErrorCode::kInternal) + 1);
    const std::string text = get_text();
    return {static_cast<ErrorCode>(code), text, get_ranks(size)};
  }

 private:
  std::span<const std::byte> take(std::size_t count) {
    if (count > rest_.size()) fail(ErrorCode::kMismatch, "a peer sent a record that is cut short");
    const std::span<const std::byte> taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }

  std::span<const std::byte> rest_;
};

}  // namespace accl
