#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/wire.h"
#include "runtime/operation.h"
#include "runtime/verdict.h"

namespace accl::runtime {

class Group;

// Turns a stalled call into an error or a warning that names the rank at fault.
//
// A rank whose collective has stood still for a second asks rank 0, which surveys all ranks and
// either fails the group for a mismatch or tells the askers who is behind. A rank that does not
// answer is frozen or cut off. None of this runs while calls move.
class Health {
 public:
  explicit Health(Group& group) : group_(group) {}

  // Throws the error that is to fail the group.
  void tick(Clock::time_point now);
  void on_note(int from, std::span<const std::byte> note);

  // Ranks are known to disagree about `operation`: only about all_to_all's counts, if `on_counts`.
  void dispute(const Operation& operation, bool on_counts);

  // Tells connected ranks, who pass it on. It thus arrives before the news that we have gone.
  void announce(const Error& error);

 private:
  enum class Note : std::uint8_t { kFailure, kAsk, kProbe, kStatus, kFinding, kCount, kPing };
  struct Survey {
    std::uint32_t number = 0;
    Clock::time_point started;
    std::map<int, Status> statuses;
    std::set<int> askers;
    bool open = false;
  };

  static WireWriter start(Note kind);
  void send(int rank, const WireWriter& note);
  void watch(Operation& operation, Clock::time_point now);
  std::vector<int> awaited_by(const Operation& operation) const;
  Finding explain(const Operation& operation, Clock::time_point now) const;
  std::string find_obstacle() const;
  void ping(const Operation& operation);
  void ask(Clock::time_point now);
  void open_survey(int asker);
  void close_survey();
  void compare_count(int from, WireReader& reader);
  Status own_status() const;

  Group& group_;
  Clock::time_point last_tick_;
  std::set<int> pinged_;
  Clock::time_point asked_;
  std::optional<Clock::time_point> unanswered_since_;
  Clock::time_point answered_;
  std::array<Finding, kLaneCount> findings_;
  Survey survey_;  // On rank 0.
};

}  // namespace accl::runtime
