#include "runtime/core/ticks.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <chrono>
#include <mutex>

namespace accl::runtime {
namespace {

struct TickPair {
  Ticks ticks = 0;
  std::int64_t nanoseconds = 0;
};

TickPair first_pair;

bool has_steady_counter() {
#ifdef __x86_64__
  unsigned unused = 0;
  unsigned power = 0;
  return __get_cpuid(0x80000007, &unused, &unused, &unused, &power) != 0 && (power & 0x100) != 0;
#else
  return false;
#endif
}

// The tightest of a few tries, since the thread may lose its core between two readings.
template <typename Other>
TickPair pair_with() {
  TickPair best;
  Ticks narrowest = ~Ticks{0};
  for (int attempt = 0; attempt < 4; ++attempt) {
    const Ticks before = read_ticks();
    const std::chrono::nanoseconds time = Other::now().time_since_epoch();
    if (const Ticks width = read_ticks() - before; width <= narrowest) {
      narrowest = width;
      best = {before + (width / 2), time.count()};
    }
  }
  return best;
}

double rate_since_first() {
  const TickPair pair = pair_with<Clock>();
  return static_cast<double>(pair.nanoseconds - first_pair.nanoseconds) /
         static_cast<double>(pair.ticks - first_pair.ticks);
}

}  // namespace

void calibrate_ticks() {
  static std::once_flag once;
  std::call_once(once, [] {
    tick_rate.counts_cycles = has_steady_counter();
    first_pair = pair_with<Clock>();
    // Long enough to get durations right to a few parts in 10,000.
    const Clock::time_point end = Clock::now() + std::chrono::microseconds(200);
    while (Clock::now() < end) {
    }
    if (tick_rate.counts_cycles) tick_rate.nanoseconds = rate_since_first();
  });
}

// The rate is measured anew, over a span that is at least as long as any reading is old.
WallClock::WallClock() : nanoseconds_(rate_since_first()) {
  const TickPair pair = pair_with<std::chrono::system_clock>();
  now_ = pair.ticks;
  unix_now_ = pair.nanoseconds;
}

std::int64_t WallClock::unix_nanoseconds(Ticks ticks) const {
  const auto ago = static_cast<double>(static_cast<std::int64_t>(now_ - ticks));
  return unix_now_ - static_cast<std::int64_t>(ago * nanoseconds_);
}

}  // namespace accl::runtime
