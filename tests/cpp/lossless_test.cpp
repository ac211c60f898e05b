#include "codec/lossless.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "codec/blocks.h"
#include "floats.h"
#include "transport/core/compressor.h"

namespace accl::test {
namespace {

using codec::Width;
using Data = std::vector<std::byte>;

// Returns the ratio. Every instruction set must write the same code, and read it back.
double round_trip(Width width, std::span<const std::byte> data) {
  Data first(data.size());
  first.resize(codec::encode(width, data, first.data(), Simd::kPortable));
  for (const Simd simd : available_simd()) {
    Data code(data.size());
    code.resize(codec::encode(width, data, code.data(), simd));
    REQUIRE(code.size() == first.size());
    if (code.size() == data.size()) continue;
    REQUIRE((code == first));
    Data back(data.size());
    REQUIRE(codec::decode(width, code, back, simd));
    REQUIRE(std::memcmp(back.data(), data.data(), data.size()) == 0);
  }
  return static_cast<double>(first.size()) / static_cast<double>(data.size());
}

TEST_CASE("every 16-bit pattern comes back, in either half of a value, coded or escaped") {
  std::vector<std::uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  CHECK(round_trip(Width::kTwoBytes, std::as_bytes(std::span(patterns))) < 0.7);
  std::ranges::shuffle(patterns, std::mt19937(1));
  for (const unsigned shift : {0, 8, 16}) {
    // One in four is a pattern, and the rest keep the block small enough to be coded.
    std::vector<std::uint32_t> singles(4 * patterns.size(), 0x7f80'0000);
    for (std::size_t index = 0; index < patterns.size(); ++index) {
      singles[(4 * index) + (index % 4)] = std::uint32_t{patterns[index]} << shift;
    }
    CHECK(round_trip(Width::kFourBytes, std::as_bytes(std::span(singles))) < 1);
  }
  std::vector<std::uint16_t> halves(4 * patterns.size(), 0x7f80);
  for (std::size_t index = 0; index < patterns.size(); ++index) {
    halves[(4 * index) + (index % 4)] = patterns[index];
  }
  CHECK(round_trip(Width::kTwoBytes, std::as_bytes(std::span(halves))) < 1);
}

// Each block has a spread of exponents and a set of zero bytes of its own.
Data random_blocks(std::mt19937& random, std::size_t width, std::size_t bytes) {
  Data data(bytes);
  std::uint32_t top = 0;
  std::uint32_t spread = 0;
  std::uint32_t kept = 0;
  for (std::size_t at = 0; at < bytes; at += width) {
    if (at / width % 256 == 0) {
      top = random() % 4 == 0 ? random() % 3 : random();
      spread = 1 + (random() % (1U << (random() % 9)));
      kept = (random() % 3 != 0 ? 0xffff'0000 : 0x7f80'0000) | (random() % 2 * 0xff00) |
             (random() % 2 * 0xff);
    }
    const std::uint32_t exponent =
        random() % 64 == 0 ? top + (random() % 3) : top - (random() % spread);
    const std::uint32_t value = ((random() & 0x807f'ffff) | (exponent & 0xff) << 23) & kept;
    const std::uint32_t stored = value >> (32 - (8 * width));
    std::memcpy(&data[at], &stored, std::min(width, bytes - at));
  }
  return data;
}

TEST_CASE("data of any length and alignment comes back, and a code that is cut short is refused") {
  std::mt19937 random(2);
  for (int round = 0; round < 300; ++round) {
    const Width width = round % 2 == 0 ? Width::kTwoBytes : Width::kFourBytes;
    const Data all = random_blocks(random, static_cast<std::size_t>(width), 8 + (random() % 9000));
    const std::span data = std::span(all).subspan(round % 8 == 0 ? random() % 4 : 0);
    if (round_trip(width, data) == 1) continue;
    Data code(data.size());
    code.resize(codec::encode(width, data, code.data()));
    Data back(data.size());
    CHECK(
        !codec::decode(width, Data(code.begin(), code.end() - 1 - (random() % code.size())), back));
  }
}

// So that a machine without AVX-512 runs all of that coder but its two intrinsics.
TEST_CASE("vectors of 64 bytes write and read the same code") {
  using Wide = codec::Blocks<codec::PortableBitmaps<64>>;
  std::mt19937 random(3);
  for (const Width width : {Width::kTwoBytes, Width::kFourBytes}) {
    constexpr std::size_t kBlocks = 200;
    const auto bytes = static_cast<unsigned>(width);
    const Data data = random_blocks(random, bytes, kBlocks * bytes * codec::kBlockValues);
    Data usual(data.size());
    Data wide(data.size());
    usual.resize(codec::encode(width, data, usual.data()));
    wide.resize(Wide::encode(bytes, data.data(), kBlocks, wide.data()));
    CHECK((wide == usual));
    Data back(data.size());
    CHECK(Wide::decode(bytes, wide.data(), wide.size(), kBlocks, back.data()));
    CHECK((back == data));
  }
}

TEST_CASE("floats shrink by their exponents and their zeros, and an estimate finds their width") {
  for (const auto& [width, ratio] :
       {std::pair(Width::kTwoBytes, 0.705), {Width::kFourBytes, 0.353}}) {
    Data data(256 * kKiB);
    fill_with_floats(data, static_cast<std::size_t>(width), 4);
    CHECK(round_trip(width, data) == doctest::Approx(ratio).epsilon(0.01));
    CHECK(codec::estimate(data).width == width);
    CHECK(codec::estimate(data).ratio == doctest::Approx(ratio).epsilon(0.02));
  }
}

TEST_CASE("a link codes for as long as it has idled while its wire lagged, and never random bits") {
  using std::chrono::microseconds;
  using transport::Compressor;
  Data floats(64 * kKiB);
  Data noise(64 * kKiB);
  fill_with_floats(floats, 2, 5);
  std::ranges::generate(
      noise, [random = std::mt19937(6)]() mutable { return static_cast<std::byte>(random()); });

  const auto pass = [](Compressor& link, bool moved, microseconds lag) {
    const Clock::time_point now = Clock::now();
    link.on_pass(now, moved);
    link.on_pass(now + microseconds(500), true);
    link.on_look(link.heeds(lag));
  };
  Compressor automatic(Compressor::Mode::kAuto);
  pass(automatic, false, microseconds(50));
  pass(automatic, true, microseconds(1000));
  CHECK(!automatic.choose(floats, false));
  pass(automatic, false, microseconds(1000));
  CHECK(automatic.choose(floats, false));
  CHECK(!automatic.choose(floats, true));
  CHECK(!automatic.choose(noise, false));
  automatic.on_coded(100, microseconds(500));
  CHECK(!automatic.choose(floats, false));
  CHECK(automatic.saved_bytes() == 100);

  CHECK(Compressor(Compressor::Mode::kOn).choose(floats, true));
  CHECK(!Compressor(Compressor::Mode::kOn).choose(noise, false));
  Compressor off(Compressor::Mode::kOff);
  pass(off, false, microseconds(1000));
  CHECK(!off.choose(floats, false));
}

}  // namespace
}  // namespace accl::test
