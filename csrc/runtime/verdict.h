#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/wire.h"
#include "runtime/call.h"

// Reads a survey of a group's ranks, and puts what is wrong into words.
namespace accl::runtime {

class Group;

struct LaneStatus {
  std::uint64_t number = 0;  // Of the last collective begun.
  Signature signature;
  std::uint32_t running = 0;   // Whether that one is unfinished.
  std::uint32_t expected = 0;  // Whether one may begin without any new call from the program.
};

struct Status {
  std::array<LaneStatus, kLaneCount> lanes;
  std::string rejection;

  static Status read(WireReader& reader);
  void write(WireWriter& writer) const;
};

using Statuses = std::map<int, Status>;  // By rank, of those that answered.

struct Finding {
  std::string text;
  std::vector<int> ranks;  // Those at fault.
};

std::optional<Finding> find_mismatch(const Group& group, const Statuses& statuses);

// Who holds up a lane's collective.
Finding find_laggards(const Group& group, const Statuses& statuses, Lane lane);

std::string describe_silent(const std::string& who);

}  // namespace accl::runtime
