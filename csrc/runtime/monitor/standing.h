#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "base/wire.h"
#include "runtime/call.h"

namespace accl::runtime {

class Group;

// A rank's answer in a roll call.
struct Standing {
  // The age of a call that began after the roll call, when others may have answered already.
  static constexpr std::int64_t kJustBegun = -2;

  struct Place {
    std::uint64_t number = 0;  // Of the last collective begun.
    Signature signature;
    std::int64_t age_ns = -1;  // Negative once that has ended.
    std::uint64_t queued = 0;
  };

  std::array<Place, kLaneCount> lanes;
  // Its oldest send or receive in the group.
  std::string transfer;
  std::int32_t transfer_peer = -1;
  std::string elsewhere;  // Its oldest call in any other group.
  std::string error;

  static Standing of(Group& group);
  static Standing read(WireReader& reader);
  void write(WireWriter& writer) const;
};

// Starts the verdict on a group in which no rank is in a call.
inline constexpr std::string_view kIdleVerdict = "no rank is behind, and none waits in a call";

// Who is behind, a finding a line. `standings` has the ranks that answered.
std::string judge_standings(const Group& group, const std::map<int, Standing>& standings);

}  // namespace accl::runtime
