#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "accl/monitor.h"
#include "runtime/core/peer_info.h"
#include "runtime/diagnose/record.h"

namespace accl::runtime {

// One rank's record at one moment.
struct Report {
  std::string_view reason;  // "failure", "signal", "call" or "peer".
  int rank = 0;             // In the largest group.
  const PeerInfo& info;
  WallClock clock;
  std::uint64_t recorded = 0;  // Calls that have ended, in the ring or not.
  std::vector<GroupFacts> groups;
  std::vector<RecordedCall> calls;  // Oldest first, and then the unfinished.
  std::uint32_t failed_group = 0;   // For a failure.
  std::string file;                 // Where the JSON has been written, if it has.

  const GroupFacts* group_of(const RecordedCall& call) const;
  // The verdicts and the last few calls.
  std::string text() const;
  std::string json(const Stats& stats) const;
};

std::string as_group_id(std::uint64_t key);

}  // namespace accl::runtime
