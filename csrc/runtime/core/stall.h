#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "base/numbers.h"
#include "runtime/core/membership.h"

namespace accl::runtime {

// The longest timeout, which stands for none. A longer one would overflow the clock's arithmetic.
inline constexpr std::chrono::milliseconds kNoTimeout = std::chrono::years(10);
// Without a timeout, how long to put up with what is surely broken.
inline constexpr std::chrono::milliseconds kLastResort = std::chrono::minutes(10);

inline std::chrono::milliseconds bounded(std::chrono::milliseconds timeout) {
  return std::clamp(timeout, std::chrono::milliseconds(1), kNoTimeout);
}

// How long a wait goes without a warning. Each later one comes after twice as long in all.
inline Clock::duration first_warning(Clock::duration timeout) {
  return std::min<Clock::duration>(std::chrono::seconds(30), timeout / 2);
}

// The workers of the ranks at the end of a chain of waits or failures. Unlike their numbers,
// these still name them after the chain has passed through a group that they are not in. The rest
// are zero.
using Origins = std::array<std::uint64_t, 16>;

// In a circle of waits, a cause that has passed would otherwise go round for ever.
inline constexpr std::uint32_t kMostHops = 8;

// Why a call stands still.
struct Finding {
  enum class Kind : std::uint8_t {
    kNobody,  // No rank is to blame.
    kBehind,
    kLost,  // In a trouble: it is no error yet, but a death that its sender has seen.
    kSilent,
  };

  std::string text;
  std::vector<int> ranks;  // Those at fault.
  Kind kind = Kind::kNobody;
  // The rank that is behind may itself be waiting, in any group. This is where such a chain ends,
  // and is empty if it goes round in a circle.
  std::string cause;
  std::uint32_t hops = 0;  // The calls between this one and the cause.
  Origins origins{};       // Unless `ranks` are known to be those.
  // Who waits in which call along that chain, from the rank that is behind.
  std::vector<std::string> waits;
};

// Renumbers the ranks that a finding of one group blames, for another.
inline Finding carry_over(Finding finding, const Membership& from, const Membership& to) {
  std::vector<transport::PeerId> blamed;
  for (const int rank : finding.ranks) {
    // A group that never formed knows none of its ranks.
    if (rank < from.size()) blamed.push_back(from.info(rank).worker);
  }
  finding.ranks = to.ranks_of(finding.origins);
  if (finding.ranks.empty()) finding.ranks = to.ranks_of(blamed);
  if (finding.origins.front() == 0 && blamed.size() <= finding.origins.size()) {
    std::ranges::copy(blamed, finding.origins.begin());
  }
  return finding;
}

// What the watchdog knows of a call that has stood still for a while.
struct Stall {
  Finding finding;
  Clock::time_point found_at;  // The finding is no older than this.
  Clock::time_point heard_at;  // When a finding last had no silent rank.
  Clock::duration next_warning{};
};

}  // namespace accl::runtime
