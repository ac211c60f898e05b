// The decoder of lossless compression. An input is a width, a size in two bytes, and a code.

#include <algorithm>
#include <optional>

#include "codec/lossless.h"
#include "fuzz.h"

using accl::codec::Width;

accl::fuzz::Seeds accl::fuzz::seeds() {
  Seeds all;
  for (const Width width : {Width::kTwoBytes, Width::kFourBytes}) {
    for (const unsigned spread : {1, 3, 9, 40}) {
      std::vector<std::byte> data(2051);
      for (std::size_t at = 3; at < data.size(); at += 4) {
        data[at] = static_cast<std::byte>(60 - (at * at / 7 % spread));
      }
      std::vector<std::byte> input(3 + data.size());
      input[0] = static_cast<std::byte>(width);
      input[1] = static_cast<std::byte>(data.size());
      input[2] = static_cast<std::byte>(data.size() >> 8);
      input.resize(3 + codec::encode(width, data, &input[3]));
      all.push_back(seed_of(input));
    }
  }
  return all;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using accl::fuzz::require;
  if (size < 3) return 0;
  const auto width = static_cast<Width>(data[0]);
  const auto code = accl::fuzz::bytes_of(data, size).subspan(3);
  std::optional<std::vector<std::byte>> first;
  for (const accl::Simd simd : accl::available_simd()) {
    std::vector<std::byte> decoded(data[1] + (256 * data[2]));
    if (!accl::codec::decode(width, code, decoded, simd)) decoded.clear();
    require(decoded == first.value_or(decoded));
    first = decoded;

    // The input is also data like any other.
    const Width valid = data[0] % 4 == 0 ? Width::kFourBytes : Width::kTwoBytes;
    std::vector<std::byte> again(code.size());
    again.resize(accl::codec::encode(valid, code, again.data(), simd));
    if (again.size() == code.size()) continue;
    decoded.assign(code.size(), {});
    require(accl::codec::decode(valid, again, decoded, simd) && std::ranges::equal(decoded, code));
  }
  return 0;
}
