#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "runtime/core/control_plane.h"
#include "runtime/diagnose/blame.h"
#include "runtime/diagnose/flight_recorder.h"
#include "runtime/diagnose/verdict.h"

namespace accl::runtime {

// Asks the ranks where they are, to find out who is behind. For a call that stands still, it leaves
// the finding in its Stall. For a dump, it gets a verdict, and never fails the group.
//
// One rank, the coordinator, queries the group for all who ask, so many askers cost no more
// connections than one. That is rank 0, unless it has gone or is silent. For a transfer, a rank
// queries its own peers. A rank that does not answer is frozen or cut off.
class StatusQuery {
 public:
  StatusQuery(const ExecContext& context, Monitor& monitor, const FlightRecorder& recorder,
              Blame& blame)
      : members_(context.members),
        control_(context.control),
        calls_(context.calls),
        status_(context.status),
        monitor_(monitor),
        recorder_(recorder),
        blame_(blame) {}

  // Wants a newer finding for `operation`, which has a Stall. Call it every tick until one comes.
  void inquire(const Operation& operation, Clock::time_point now);
  // Asks about the collectives, even if an answer is still due.
  void ask(Clock::time_point now) { ask(now, true); }

  void ask_for_dump();
  // A failed group's error is its verdict.
  bool awaits_verdict() const { return wants_verdict_ && !status_.failed(); }
  const std::string& verdict() const { return verdict_; }

  // This rank has moved the data of a long call, which keeps the whole group from timing out.
  void on_data_moved(Clock::time_point now) { data_moved_at_ = now; }
  Clock::duration idle_time() const;

  // These two throw the error that is to fail the group.
  void tick(Clock::time_point now);
  void on_note(Note kind, int from, WireReader& reader);
  // This process was stopped, so its peers are not to blame for the answers that it lacks.
  void start_over();

 private:
  struct Round {
    std::uint32_t number = 0;  // Zero while none is open.
    Clock::time_point started;
    std::set<int> ranks;
    bool for_dump = false;
    Statuses statuses;
  };
  struct Ask {
    Clock::rep time = 0;  // By the asker's own clock.
    bool for_stall = false;
    bool for_dump = false;
  };
  using Askers = std::map<int, Ask>;

  void ask(Clock::time_point now, bool for_stall);
  bool is_answer_due(Clock::time_point now);
  int choose_coordinator() const;
  void add_asker(int rank, const Ask& ask);
  void open(Round& round, std::set<int> ranks, bool for_dump);
  bool is_complete(const Round& round) const;
  void open_for_askers();
  void answer_askers();
  void send_verdicts();
  void explain_transfers();
  void fail_if_never_matched(const Operation& operation) const;
  void on_status(int from, WireReader& reader);
  void on_finding(WireReader& reader);
  RankStatus own_status() const;
  void add_dump_details(RankStatus& status) const;

  const Membership& members_;
  const ControlPlane& control_;
  CallQueue& calls_;
  const GroupStatus& status_;
  Monitor& monitor_;
  const FlightRecorder& recorder_;
  Blame& blame_;
  std::uint32_t rounds_ = 0;
  std::optional<Clock::time_point> data_moved_at_;

  // As an asker.
  int coordinator_ = 0;
  std::optional<Clock::time_point> asked_;  // While an answer is due.
  std::set<int> mute_;                      // Coordinators that gave none.
  bool wants_verdict_ = false;
  std::string verdict_;

  // As the coordinator. Those who ask during a status query get the next, so that no finding is
  // stale.
  Round of_group_;
  Askers askers_;
  Askers next_askers_;
  std::optional<Clock::time_point> mismatch_since_;

  Round of_peers_;
  std::set<int> next_peers_;
};

}  // namespace accl::runtime
