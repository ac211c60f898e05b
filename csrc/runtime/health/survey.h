#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "runtime/health/blame.h"
#include "runtime/health/note.h"
#include "runtime/health/verdict.h"

namespace accl::runtime {

// Finds out why calls stand still, and leaves the finding in each one's Stall.
//
// For a collective, one rank surveys the group for all who ask. That is rank 0, unless it has gone
// or is silent. For a transfer, a rank surveys its own peers. A rank that does not answer is frozen
// or cut off.
class Surveys {
 public:
  Surveys(Group& group, Blame& blame) : group_(group), blame_(blame) {}

  // Wants a newer finding for `operation`, which has a Stall. Call it every tick until one comes.
  void inquire(const Operation& operation, Clock::time_point now);
  // Asks about the collectives, even if an answer is still due.
  void ask(Clock::time_point now);

  // These two throw the error that is to fail the group.
  void tick(Clock::time_point now);
  void on_note(Note kind, int from, WireReader& reader);
  // This process was stopped, so its peers are not to blame for the answers that it lacks.
  void start_over();

 private:
  struct Survey {
    std::uint32_t number = 0;  // Zero while none is open.
    Clock::time_point started;
    std::set<int> ranks;
    Statuses statuses;
  };
  using Askers = std::map<int, Clock::rep>;  // With the time of asking, by each one's own clock.

  int choose_surveyor() const;
  void open(Survey& survey, std::set<int> ranks);
  bool is_complete(const Survey& survey) const;
  void open_for_askers();
  void answer_askers();
  void explain_transfers();
  void fail_if_never_matched(const Operation& operation) const;
  void on_status(int from, WireReader& reader);
  void on_finding(WireReader& reader);
  Status own_status() const;

  Group& group_;
  Blame& blame_;
  std::uint32_t surveys_ = 0;

  // As an asker.
  int surveyor_ = 0;
  std::optional<Clock::time_point> asked_;  // While an answer is due.
  std::set<int> mute_;                      // Surveyors that gave none.

  // As the surveyor. Those who ask during a survey get the next, so that no finding is stale.
  Survey of_group_;
  Askers askers_;
  Askers next_askers_;
  std::optional<Clock::time_point> mismatch_since_;

  Survey of_peers_;
  std::set<int> next_peers_;
};

}  // namespace accl::runtime
