#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "accl/monitor.h"
#include "runtime/core/peer_info.h"
#include "runtime/diagnose/record.h"

namespace accl::runtime {

// One rank's record at one moment.
struct Report {
  std::string_view reason;  // "failure", "signal", "call", "peer" or "live".
  int rank = 0;             // Its global rank.
  const PeerInfo& info;
  WallClock clock;
  std::uint64_t recorded = 0;  // Calls that have ended, in the ring or not.
  std::vector<GroupFacts> groups;
  std::vector<RecordedCall> calls;  // Oldest first, and then the unfinished.
  std::uint32_t failed_group = 0;   // For a failure.
  std::string main_thread;          // Where that is.
  std::string file;                 // Where the JSON has been written, if it has.

  const GroupFacts* group_of(const RecordedCall& call) const;
  // The verdicts and the last few calls.
  std::string text() const;
  // As one line, or with each value on its own.
  enum class Layout : std::uint8_t { kLine, kIndented };
  std::string json(const Stats& stats, Layout layout = Layout::kIndented) const;

  // The lines of a journal: see Journal. The first is for a call that has ended, and the second
  // holds all else.
  std::string journal_call(const RecordedCall& call, std::uint64_t index) const;
  std::string journal_state(const Stats& stats, const std::set<CallSite>& sites,
                            std::uint64_t serial) const;
};

std::string as_group_id(std::uint64_t key);

}  // namespace accl::runtime
