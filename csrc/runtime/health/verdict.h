#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/wire.h"
#include "runtime/call.h"
#include "runtime/health/stall.h"

// Reads a survey of a group's ranks, and puts what is wrong into words.
namespace accl::runtime {

class Group;
class Operation;

struct LaneStatus {
  std::uint64_t number = 0;  // Of the last collective begun.
  Signature signature;
  std::uint32_t running = 0;   // Whether that one is unfinished.
  std::uint32_t expected = 0;  // Whether one may begin without any new call from the program.
};

struct Status {
  std::array<LaneStatus, kLaneCount> lanes;
  std::string rejection;
  Finding hindrance;  // See Blame::own_hindrance.
  // See the methods of Health and Group with these names.
  Clock::duration idle_time{};
  std::vector<int> unreachable;
  bool is_closing = false;

  static Status read(WireReader& reader, int size);
  void write(WireWriter& writer) const;
};

inline const LaneStatus& in(const Status& status, Lane lane) {
  return status.lanes[static_cast<int>(lane)];
}

using Statuses = std::map<int, Status>;  // By rank, of those that answered.

std::optional<Finding> find_mismatch(const Group& group, const Statuses& statuses);

// A collective that some rank runs, and the ranks that are yet to make it.
struct MissedCall {
  std::string call;
  std::vector<int> ranks;
};
std::optional<MissedCall> find_call_not_made(const Group& group, const Statuses& statuses);
// The least of the ranks' idle times.
Clock::duration idle_time_of(const Statuses& statuses);

// Who holds up a lane's collective.
Finding find_laggards(const Group& group, const Statuses& statuses, Lane lane);
// What the peers that a transfer awaits are doing instead.
Finding find_unmatched(const Group& group, const Statuses& statuses, const std::vector<int>& peers);

void write_finding(WireWriter& writer, const Finding& finding);
Finding read_finding(WireReader& reader, int size);

// In order, and each once.
std::vector<int> awaited_by(const Operation& operation);
// As "rank 3 (host b, pid 911)", or "ranks 0-2".
std::string name_ranks(const Group& group, const std::vector<int>& ranks);

// Ranks by what they did.
using Deeds = std::map<std::string, std::vector<int>>;
// Joins "<ranks> <deed>" for each deed, the rarest first, as the likeliest to be the mistake.
std::string list_deeds(const Group& group, const Deeds& deeds);
// The ranks of all the deeds, but for one that more than `most` ranks share.
std::vector<int> doers(const Deeds& deeds, std::size_t most);

}  // namespace accl::runtime
