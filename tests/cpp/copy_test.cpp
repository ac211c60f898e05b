#include "base/copy.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

// Enough turns that copy_for_peer tries each of its ways.
TEST_CASE("copies are exact at any length and alignment, and touch nothing else") {
  constexpr std::size_t kRoom = 20'000;
  constexpr std::size_t kPage = 4096;
  std::mt19937 random(3);
  std::vector<std::byte> source(kRoom);
  for (std::byte& byte : source) byte = static_cast<std::byte>(1 + (random() % 255));
  for (const auto copy : {accl::copy_bytes, accl::copy_for_peer, accl::copy_to_memory}) {
    for (int turn = 0; turn < 300; ++turn) {
      const std::size_t from = random() % 128;
      const std::size_t bytes = random() % (kRoom - 128 - kPage);
      std::vector<std::byte> target(kRoom);
      // Up to 63 bytes further into a page than the source.
      const std::size_t to = (reinterpret_cast<std::uintptr_t>(&source[from]) + (random() % 64) -
                              reinterpret_cast<std::uintptr_t>(target.data())) %
                             kPage;
      std::vector<std::byte> wanted(kRoom);
      std::copy_n(&source[from], bytes, &wanted[to]);
      copy(&target[to], &source[from], bytes);
      INFO(bytes, " bytes from ", from, " to ", to);
      REQUIRE(target == wanted);
    }
  }
}
