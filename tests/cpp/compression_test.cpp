#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "base/narrow.h"
#include "plan_cases.h"
#include "reduce/simd.h"

namespace accl::testing {
namespace {

using NarrowBytes = std::vector<std::byte>;
constexpr std::array kCompressions{Compression::kFloat16, Compression::kBFloat16,
                                   Compression::kInt8};

// The output is exactly as long as it should be, so that a sanitizer sees any overrun.
NarrowBytes sum_stored(const std::vector<NarrowBytes>& arrays, std::size_t count, Compression from,
                       Compression to, Simd simd, double divisor = 1, float* error = nullptr) {
  std::vector<const std::byte*> inputs;
  inputs.reserve(arrays.size());
  for (const NarrowBytes& array : arrays) inputs.push_back(array.data());
  NarrowBytes output(narrow_bytes(to, count * sizeof(float)));
  reduce::combine({DataType::kFloat32, ReduceOp::kAverage, inputs, output.data(), count, divisor,
                   false, from, to, error, 1},
                  simd);
  return output;
}

std::vector<float> there_and_back(std::vector<float> values, Compression compression, Simd simd) {
  const std::span<const std::byte> wide = std::as_bytes(std::span(values));
  const NarrowBytes narrow = sum_stored({{wide.begin(), wide.end()}}, values.size(),
                                        Compression::kNone, compression, simd);
  std::ranges::copy(sum_stored({narrow}, values.size(), compression, Compression::kNone, simd),
                    std::as_writable_bytes(std::span(values)).begin());
  return values;
}

TEST_CASE("compression: instruction sets agree on any bits") {
  std::mt19937 random(7);
  for (int trial = 0; trial < 300; ++trial) {
    const Compression narrow = kCompressions[trial % 3];
    const std::size_t count = 1 + (random() % (3 * kNarrowRun));
    std::vector<NarrowBytes> arrays(1 + (random() % 4), NarrowBytes(count * sizeof(float)));
    for (NarrowBytes& array : arrays) {
      std::ranges::generate(array, [&] { return static_cast<std::byte>(random()); });
    }
    const auto whole_trip = [&](Simd simd) {
      NarrowBytes carried = arrays.back();
      float* error = trial % 2 == 0 ? nullptr : reinterpret_cast<float*>(carried.data());
      const NarrowBytes sum = sum_stored(arrays, count, Compression::kNone, narrow, simd, 1, error);
      const NarrowBytes own = sum_stored({arrays[0]}, count, Compression::kNone, narrow, simd);
      const NarrowBytes total = sum_stored({sum, own}, count, narrow, narrow, simd, 3, error);
      return std::array{sum, total, carried,
                        sum_stored({total}, count, narrow, Compression::kNone, simd)};
    };
    for (const Simd simd : available_simd()) {
      INFO("trial ", trial, " with ", name_of(simd));
      REQUIRE(whole_trip(simd) == whole_trip(Simd::kPortable));
    }
  }
}

TEST_CASE("compression: float16 keeps 11 bits over the whole range of float32") {
  for (const Simd simd : available_simd()) {
    for (int exponent = -139; exponent <= 127; ++exponent) {
      const float largest = std::ldexp(2047.0F / 1024, exponent);
      const float small = std::ldexp(-1025.0F / 1024, std::max(exponent - 28, -139));
      const std::vector<float> values{largest, small, std::numeric_limits<float>::infinity(), 0};
      INFO("2^", exponent, " with ", name_of(simd));
      REQUIRE(there_and_back(values, Compression::kFloat16, simd) == values);
    }
  }
}

TEST_CASE("compression: each run of float16 has a scale of its own") {
  std::vector<float> values(kNarrowRun, 0x1p100F);
  values.resize((2 * kNarrowRun) + 1, 0x1.8p-100F);
  CHECK(there_and_back(values, Compression::kFloat16, available_simd().back()) == values);
}

TEST_CASE("compression: int8 is within half a step of each run's own, at any magnitude") {
  std::mt19937 random(11);
  std::uniform_real_distribution<float> unit(-1, 1);
  for (const Simd simd : available_simd()) {
    for (int exponent = -149; exponent <= 127; ++exponent) {
      std::vector<float> values((2 * kNarrowRun) + 1 + (random() % kNarrowRun));
      for (std::size_t i = 0; i < values.size(); ++i)
        values[i] = std::ldexp(unit(random), i / kNarrowRun == 1 ? -exponent / 2 : exponent);
      const std::vector<float> back = there_and_back(values, Compression::kInt8, simd);
      for (std::size_t first = 0; first < values.size(); first += kNarrowRun) {
        double largest = 0;
        double worst = 0;
        for (std::size_t i = first; i < std::min(first + kNarrowRun, values.size()); ++i) {
          largest = std::max(largest, std::abs(double{values[i]}));
          worst = std::max(worst, std::abs(double{values[i]} - back[i]));
        }
        INFO("2^", exponent, " with ", name_of(simd));
        REQUIRE(worst <= std::max(largest / 250, 0x1p-127));
      }
    }
  }
}

TEST_CASE("compression: every plan passes the checker, and has half the traffic") {
  for (const plan::Topology& topology : sample_topologies()) {
    if (topology.host_count() == 1) continue;
    for (plan::Shape shape : all_shapes(topology)) {
      if (!is_reduction(shape.collective) || is_rooted(shape.collective) || shape.guard_range)
        continue;
      const plan::Shape plain = shape;
      shape.compression = Compression::kFloat16;
      for (const char* algorithm : {"auto", "ring", "halving", "tree"}) {
        for (const auto& bid : collectives::collect_bids({shape}, topology, kMiB, {algorithm})) {
          INFO(label(shape, topology, bid.choice));
          const Plans plans(topology, shape, bid.choice);
          const bool applies = !bid.choice.flat || topology.most_per_host() == 1;
          for (const std::string& order : plans.check())
            REQUIRE((order.find('[') != std::string::npos) == applies);
          CHECK(bid.load.network_volume ==
                doctest::Approx(hybrid_load(plain, topology, bid.choice).network_volume /
                                (applies ? 2 : 1)));
        }
      }
    }
  }
}

TEST_CASE("compression: only the hosts' sums and their total are rounded") {
  const Plans plans(plan::Topology::uniform(2, 2), {.compression = Compression::kBFloat16});
  CHECK(plans.check() == std::set<std::string>{"[([(0+1)]+[(2+3)])]"});
}

TEST_CASE("compression: a reduce_scatter does not round its total") {
  const Plans plans(plan::Topology::uniform(2, 2),
                    {.collective = Collective::kReduceScatter, .compression = Compression::kInt8});
  CHECK(plans.check() == std::set<std::string>{"([(0+1)]+[(2+3)])"});
}

TEST_CASE("compression: the checker refuses a message from wide cells") {
  Plans plans(plan::Topology::uniform(2, 2), {.compression = Compression::kBFloat16});
  for (plan::Plan& plan : plans.of) plan.narrow.end = plan.cells - 1;
  CHECK(plans.fault().find("messages are narrow") != std::string::npos);
}

}  // namespace
}  // namespace accl::testing
