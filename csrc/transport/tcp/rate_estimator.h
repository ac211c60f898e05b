#pragma once

#include <cstddef>
#include <cstdint>

#include "base/numbers.h"

// Measurements that decide how data is dealt to a peer's connections. They read no socket or clock.
namespace accl::transport {

// Estimates one connection's rate from how fast its bytes are acknowledged.
class RateEstimator {
 public:
  // `written` counts all bytes ever given to the connection; `backlog` is those unacknowledged.
  void observe(Clock::time_point now, std::uint64_t written, std::size_t backlog);
  void add(std::size_t bytes) { backlog_ += bytes; }
  void set_round_trip(double seconds) { round_trip_ = seconds; }

  double rate() const { return rate_; }  // Bytes a second.
  std::size_t backlog() const { return backlog_; }
  Clock::duration round_trip() const;
  // How many of all bytes `written` may have arrived, although not all are acknowledged.
  std::uint64_t arrived_of(std::uint64_t written) const;
  std::size_t piece_bytes() const;
  // When a piece given now would have arrived.
  double seconds_to_deliver(std::size_t bytes) const {
    return static_cast<double>(backlog_ + bytes) / rate_;
  }
  // Whether the bandwidth-delay product is in flight. More would only wait in a queue, where a
  // faster connection cannot take it over.
  bool full() const;

 private:
  double rate_ = 40e6;
  double round_trip_ = 0;
  std::size_t backlog_ = 0;
  Clock::time_point since_;
  std::uint64_t acknowledged_ = 0;  // At since_.
  bool ran_dry_ = true;             // Since then.
  bool was_full_ = false;
};

// Doubles a peer's connections for as long as that raises the rate.
class Growth {
 public:
  static constexpr std::size_t kFirst = 4;
  static constexpr std::size_t kMost = 32;

  // `bytes` were dealt over `span`, during which data always waited for a connection.
  void observe(Clock::duration span, std::size_t bytes);
  std::size_t wanted() const { return wanted_; }

 private:
  std::size_t wanted_ = kFirst;
  bool settled_ = false;
  double best_rate_ = 0;
  Clock::duration span_{};
  std::size_t bytes_ = 0;
};

}  // namespace accl::transport
