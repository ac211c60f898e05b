#pragma once

#include <map>
#include <span>
#include <string>

#include "runtime/health/blame.h"
#include "runtime/health/survey.h"
#include "runtime/operation.h"

namespace accl::runtime {

class Group;

// Turns a stalled call into an error or a warning that names the rank at fault.
//
// A call that has stood still for a second starts surveys, which either fail the group for a
// mismatch or find who is behind. None of this runs while calls move.
class Health {
 public:
  explicit Health(Group& group) : group_(group) {}

  // These two throw the error that is to fail the group.
  void tick(Clock::time_point now);
  void on_note(int from, std::span<const std::byte> note);

  // Ranks are known to disagree about `operation`: only about all_to_all's counts, if `on_counts`.
  void dispute(const Operation& operation, bool on_counts);

  // Tells connected ranks, who pass it on. It thus arrives before the news that we have gone.
  void announce(const Error& error);
  // Once the group has failed, gives the error to a rank whose note shows that it has not heard.
  void repeat_failure(int from, std::span<const std::byte> note);

  // Any note from a rank shows that it can be reached.
  void on_heard(int rank) { unanswered_.erase(rank); }
  // The ranks that have left this one's pings unanswered for a while, in order.
  std::vector<int> unreachable() const;
  // How long ago this rank last moved the data of a long call of the group.
  Clock::duration idle_time() const;

  Blame& blame() { return blame_; }

 private:
  void watch(Operation& operation, Clock::time_point now);
  std::string explain(const Operation& operation) const;
  void warn(const Operation& operation, Clock::time_point now);
  void ping(Operation& operation, Clock::time_point now, Clock::duration pause);
  void compare_count(int from, WireReader& reader);

  Group& group_;
  Blame blame_{group_};
  Surveys surveys_{group_, blame_};
  Clock::time_point last_tick_;
  std::map<int, Clock::time_point> unanswered_;  // Since the ping.
  std::optional<Clock::time_point> data_moved_at_;
  Clock::time_point transfer_warned_at_;
  WireWriter failure_;  // The note, once there is one.
};

}  // namespace accl::runtime
