#include "codec/lossless.h"

#include <algorithm>
#include <array>

#include "codec/block_coder.h"

namespace accl::codec {
namespace {

const BlockCoder& coder_for([[maybe_unused]] Simd simd) {
#ifdef __x86_64__
  if (simd == Simd::kAvx512) return kAvx512Coder;
  if (simd == Simd::kAvx2) return kAvx2Coder;
#endif
  return kPortableCoder;
}

std::size_t block_bytes(Width width) { return kBlockValues * static_cast<std::size_t>(width); }

}  // namespace

// What is left after the last whole block is copied.
std::size_t encode(Width width, std::span<const std::byte> data, std::byte* code, Simd simd) {
  const std::size_t blocks = data.size() / block_bytes(width);
  const std::size_t whole = blocks * block_bytes(width);
  const std::size_t bytes =
      coder_for(simd).encode(static_cast<unsigned>(width), data.data(), blocks, code);
  std::ranges::copy(data.subspan(whole), code + bytes);
  return bytes + (data.size() - whole);
}

bool decode(Width width, std::span<const std::byte> code, std::span<std::byte> data, Simd simd) {
  if (width != Width::kTwoBytes && width != Width::kFourBytes) return false;
  const std::size_t blocks = data.size() / block_bytes(width);
  const std::span<std::byte> rest = data.subspan(blocks * block_bytes(width));
  if (code.size() < rest.size() ||
      !coder_for(simd).decode(static_cast<unsigned>(width), code.data(), code.size() - rest.size(),
                              blocks, data.data())) {
    return false;
  }
  std::ranges::copy(code.last(rest.size()), rest.data());
  return true;
}

Estimate estimate(std::span<const std::byte> data) {
  constexpr std::size_t kSampleBytes = 4 * kBlockValues;
  constexpr std::size_t kSamples = 3;
  const std::size_t places = data.size() / kSampleBytes;
  Estimate best;
  if (places == 0) return best;
  std::array<std::byte, kSampleBytes> code;
  for (const Width width : {Width::kFourBytes, Width::kTwoBytes}) {
    std::size_t bytes = 0;
    for (std::size_t sample = 0; sample < kSamples; ++sample) {
      const std::size_t place = ((2 * sample) + 1) * places / (2 * kSamples);
      bytes += encode(width, data.subspan(place * kSampleBytes, kSampleBytes), code.data());
    }
    const double ratio = static_cast<double>(bytes) / (kSamples * kSampleBytes);
    if (ratio < best.ratio) best = {width, ratio};
  }
  return best;
}

}  // namespace accl::codec
