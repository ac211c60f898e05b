#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/wire.h"
#include "runtime/core/call.h"
#include "runtime/core/stall.h"

// Reads the ranks' answers to a status query, and puts what is wrong into words.

#include "runtime/core/membership.h"
#include "runtime/core/operation.h"

namespace accl::runtime {

struct CallStatus {
  std::uint64_t number = 0;  // Of the last collective begun.
  Signature signature;
  std::uint32_t running = 0;   // Whether that one is unfinished.
  std::uint32_t expected = 0;  // Whether one may begin without any new call from the program.

  // These two are filled for a dump only.
  std::int64_t age_ns = -1;  // Of the running collective.
  std::uint64_t queued = 0;

  // The age of one that began after the query, when other ranks may have answered already.
  static constexpr std::int64_t kJustBegun = -2;
};

// A rank's answer to a status query.
struct RankStatus {
  std::array<CallStatus, kMemoryTypes> by_memory;
  std::string rejection;
  Finding hindrance;  // See Blame::own_hindrance.
  // How long ago it last moved the data of a long call of the group.
  Clock::duration idle_time{};
  std::vector<int> unreachable;
  bool is_closing = false;
  struct Origin {
    std::string site;
    bool is_routine = false;  // See CallRecord::is_routine.
  };
  std::array<Origin, kMemoryTypes> origins;  // Of the running collectives.
  std::string main_thread;                   // Where that is, unless the rank is held up in a call.

  // These are filled for a dump only.
  std::string transfer;  // Its oldest send or receive in the group.
  std::int32_t transfer_peer = -1;
  std::string elsewhere;  // Its oldest call in any other group.

  static RankStatus read(WireReader& reader, int size);
  void write(WireWriter& writer) const;
};

inline const CallStatus& in(const RankStatus& status, MemoryType memory) {
  return status.by_memory[static_cast<int>(memory)];
}

using Statuses = std::map<int, RankStatus>;  // By rank, of those that answered.

std::optional<Finding> find_mismatch(const Membership& members, const Statuses& statuses);

// A collective that some rank runs, and the ranks that are yet to make it.
struct MissedCall {
  std::string call;
  std::vector<int> ranks;
};
std::optional<MissedCall> find_call_not_made(const Membership& members, const Statuses& statuses);
// The least of the ranks' idle times.
Clock::duration idle_time_of(const Statuses& statuses);

// Who holds up the oldest running collective on that memory type.
Finding find_laggards(const Membership& members, const Statuses& statuses, MemoryType memory);
// What the peers that a transfer awaits are doing instead.
Finding find_unmatched(const Membership& members, const Statuses& statuses,
                       const std::vector<int>& peers);

// Starts a dump's verdict on a group in which no rank is in a call.
inline constexpr std::string_view kIdleVerdict = "no rank is behind, and none waits in a call";
// For a dump: who is behind and who waits, a finding a line.
std::string describe_statuses(const Membership& members, const Statuses& statuses);

void write_finding(WireWriter& writer, const Finding& finding);
Finding read_finding(WireReader& reader, int size);

// In order, and each once.
std::vector<int> awaited_by(const Operation& operation);
CallSite site_of(const Operation& operation);
// An entry of Finding::waits, for a call of this rank's.
std::string describe_wait(const Membership& members, const Operation& operation);
// As "rank 3 (host b, pid 911)", or "ranks 0-2".
std::string name_ranks(const Membership& members, const std::vector<int>& ranks);

// Ranks by what they did.
using Actions = std::map<std::string, std::vector<int>>;
// Joins "<ranks> <action>" for each action, the rarest first, as the likeliest to be the mistake.
// Among equally rare ones, that of `suspect` comes first.
std::string list_actions(const Membership& members, const Actions& actions, int suspect = -1);
// The ranks of all the actions, but for one that more than `most` ranks share.
std::vector<int> doers(const Actions& actions, std::size_t most);

}  // namespace accl::runtime
