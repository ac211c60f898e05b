#include <doctest/doctest.h>

#include <algorithm>

#include "transport/tcp/rate_estimator.h"

namespace accl::transport {
namespace {

using std::chrono::milliseconds;

// A simulated connection, on a simulated clock.
struct Path {
  RateEstimator rate_estimator;
  Clock::time_point now;
  std::uint64_t written = 0;

  // Each millisecond the sender fills the connection, up to `offered` bytes a second, and the path
  // takes away `rate` bytes a second.
  void run(int ticks, double rate, double offered = 1e12) {
    for (int tick = 0; tick < ticks; ++tick) {
      auto left = static_cast<std::size_t>(offered / 1000);
      while (left > 0 && !rate_estimator.full()) {
        const std::size_t piece = std::min(left, rate_estimator.piece_bytes());
        rate_estimator.add(piece);
        written += piece;
        left -= piece;
      }
      now += milliseconds(1);
      const auto carried =
          std::min(rate_estimator.backlog(), static_cast<std::size_t>(rate / 1000));
      rate_estimator.observe(now, written, rate_estimator.backlog() - carried);
    }
  }
};

std::size_t connections_for(double flow_rate, double link_rate) {
  Growth growth;
  for (int tick = 0; tick < 100; ++tick) {
    const double rate = std::min(link_rate, flow_rate * static_cast<double>(growth.wanted()));
    growth.observe(milliseconds(10), static_cast<std::size_t>(rate / 100));
  }
  return growth.wanted();
}

TEST_CASE("a gauge follows a busy connection's rate up and down") {
  Path path;
  for (const double rate : {300e6, 10e6, 1200e6}) {
    path.run(500, rate);
    CHECK(path.rate_estimator.rate() == doctest::Approx(rate).epsilon(0.1));
    // What is queued beyond this could have gone by a faster connection.
    CHECK(path.rate_estimator.seconds_to_deliver(0) < 0.02);
  }
}

TEST_CASE("a gauge does not take a quiet connection for a slow one") {
  Path path;
  path.run(500, 300e6);
  path.run(500, 300e6, 1e6);
  CHECK(path.rate_estimator.rate() > 200e6);
}

TEST_CASE("a gauge allows more in flight on a longer path") {
  RateEstimator rate_estimator;
  rate_estimator.add(kMiB);
  CHECK(rate_estimator.full());
  rate_estimator.set_round_trip(0.05);
  CHECK_FALSE(rate_estimator.full());
}

TEST_CASE("connections double until one doubling gains nothing") {
  CHECK(connections_for(1e9, 1e9) == 8);
  CHECK(connections_for(1e8, 8e8) == 16);
  CHECK(connections_for(1e6, 1e9) == Growth::kMost);
}

}  // namespace
}  // namespace accl::transport
