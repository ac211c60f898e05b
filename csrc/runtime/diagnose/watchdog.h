#pragma once

#include <map>
#include <span>
#include <string>

#include "runtime/core/operation.h"
#include "runtime/diagnose/blame.h"
#include "runtime/diagnose/status_query.h"

namespace accl::runtime {

// Turns a stalled call into an error or a warning that names the rank at fault.
//
// A call that has stood still for a second starts status queries, which either fail the group for a
// mismatch or find who is behind. None of this runs while calls move.
class Watchdog {
 public:
  Watchdog(const ExecContext& context, ControlPlane& control, Monitor& monitor,
           FlightRecorder& recorder);

  const Membership& members() const { return members_; }
  const CallQueue& calls() const { return calls_; }
  const ControlPlane& control() const { return control_; }
  bool is_working() const { return status_.has_formed && !status_.failed(); }
  FlightRecorder& recorder() { return recorder_; }
  Blame& blame() { return blame_; }
  StatusQuery& query() { return query_; }

  // These two throw the error that is to fail the group.
  void tick(Clock::time_point now);
  void on_note(Note kind, int from, WireReader& reader);

  struct Standstill {
    Clock::time_point since;
    std::string text;  // As 'after 41 s in all_reduce #2 in group "dp": rank 1 did not ...'.
  };
  // The call that has stood still for longest, of those for which a reason is known.
  std::optional<Standstill> standstill(Clock::time_point now) const;

  // For an operation about which ranks are known to disagree.
  void dispute(const Operation& operation);

  // Tells connected ranks, who pass it on. It thus arrives before the news that we have gone.
  void announce(const Error& error);
  // Once the group has failed, gives the error to a rank whose note shows that it has not heard.
  void repeat_failure(int to);
  // Tells the ranks of this rank's other groups, which may soon miss it.
  void share_trouble(const Error& error);

 private:
  void watch(Operation& operation, Clock::time_point now);
  std::string explain(const Operation& operation) const;
  void warn(const Operation& operation, Clock::time_point now);
  void ping(Operation& operation, Clock::time_point now, Clock::duration pause);
  void compare_count(int from, WireReader& reader);

  const Membership& members_;
  ControlPlane& control_;
  CallQueue& calls_;
  GroupStatus& status_;
  Monitor& monitor_;
  FlightRecorder& recorder_;
  Blame blame_;
  StatusQuery query_;
  Clock::time_point woke_;  // As ControlPlane::woke() was at the last tick.
  Clock::time_point transfer_warned_at_;
  WireWriter failure_;  // The note, once there is one.
};

}  // namespace accl::runtime
