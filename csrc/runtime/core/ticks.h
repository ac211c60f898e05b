#pragma once

#include <cstdint>

#include "base/numbers.h"

// A clock that is cheap enough to read twice in every call: the CPU's cycle counter, where that
// runs at a steady rate. Unlike Clock, reading it does not wait for earlier loads.
namespace accl::runtime {

using Ticks = std::uint64_t;

struct TickRate {
  bool counts_cycles = false;
  double nanoseconds = 1;
};
inline TickRate tick_rate;

// Sets tick_rate, the first time. It must come before any reading.
void calibrate_ticks();

inline Ticks read_ticks() {
#ifdef __x86_64__
  if (tick_rate.counts_cycles) return __builtin_ia32_rdtsc();
#endif
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

// Never negative, though two cores' counters may be a little apart.
inline std::int64_t nanoseconds_between(Ticks from, Ticks to) {
  const auto ticks = static_cast<std::int64_t>(to - from);
  return ticks > 0 ? static_cast<std::int64_t>(static_cast<double>(ticks) * tick_rate.nanoseconds)
                   : 0;
}

// Turns past readings into the time of day, which is the one clock that hosts share.
class WallClock {
 public:
  WallClock();

  Ticks now() const { return now_; }
  std::int64_t unix_nanoseconds(Ticks ticks) const;

 private:
  Ticks now_;
  std::int64_t unix_now_;
  double nanoseconds_;
};

}  // namespace accl::runtime
