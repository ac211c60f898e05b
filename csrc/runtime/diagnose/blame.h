#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "accl/error.h"
#include "runtime/core/operation.h"
#include "runtime/exec/context.h"

namespace accl::runtime {

class Monitor;

bool quotes(std::string_view reason, const Finding& trouble);

// Tells the first rank to fall from those that gave up after it, in this group or in another.
class Blame {
 public:
  // A rank that failed tells why before it goes. This lets the news arrive by any route.
  static constexpr auto kDelay = std::chrono::milliseconds(150);

  Blame(const ExecContext& context, Monitor& monitor)
      : members_(context.members),
        control_(context.control),
        calls_(context.calls),
        status_(context.status),
        monitor_(monitor) {}

  [[noreturn]] void fail_with(const Finding& finding, ErrorCode code, const std::string& message);

  // Another of this rank's groups has failed, so it may soon leave this one, or stop calling.
  void share_trouble(const Membership& failed, const Finding& error);
  // `rank` has died. A launcher may now end this rank too, whose peers may not know of that one.
  void share_loss(int rank);
  void on_trouble(int rank, Finding error);
  // Takes this rank's trouble back, if it is still making calls long after.
  void tick(Clock::time_point now);
  // The error that `rank` has lately had in another group. No text for none.
  Finding trouble_of(int rank) const;
  // The same for this rank, which gives up for `reason`.
  Finding own_trouble(std::string_view reason) const;

  // What to say if `operation` needs a rank that has gone.
  std::optional<Finding> find_lost(const Operation& operation, Clock::time_point now) const;
  // What became of the first rank to go, of those that went before `time`.
  std::optional<Finding> find_first_gone(Clock::time_point time) const;

  // The first rank that is known to have died, if one is.
  const std::optional<Finding>& death() const { return death_; }
  void share_death(const Finding& death);
  // The same, for any thread.
  bool knows_of_death() const { return knows_of_death_; }
  // For a rank that has gone, or is closing the group.
  Finding describe_fall(int rank) const;
  // What this rank is doing instead of the call that others wait for. No text if nothing is known.
  Finding own_hindrance() const;

 private:
  struct Trouble {
    Finding error;
    Clock::time_point time;
    std::uint64_t calls = 0;
    std::optional<std::uint64_t>
        ended;  // This rank's calls in all groups, once it could have left.
  };

  void tell(const Finding& trouble, bool may_connect) const;
  std::uint64_t calls_begun() const;
  bool fell_before(int rank, int other) const;

  const Membership& members_;
  const ControlPlane& control_;
  const CallQueue& calls_;
  GroupStatus& status_;
  Monitor& monitor_;
  std::map<int, Trouble> troubles_;
  bool has_shared_loss_ = false;
  std::optional<Finding> death_;
  std::atomic<bool> knows_of_death_{false};
};

}  // namespace accl::runtime
