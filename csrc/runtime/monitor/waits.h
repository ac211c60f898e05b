#pragma once

#include <cstdint>
#include <vector>

#include "runtime/monitor/ticks.h"
#include "runtime/operation.h"
#include "transport/link.h"

namespace accl::runtime {

class Group;

// Charges the time for which a lane's collectives stand still to the ranks that cause it.
//
// In a ring or a tree most ranks wait for a neighbour that is itself waiting. So each rank passes
// on whom it has waited for longest in this call, and for how long: in its messages' labels, and in
// its notice on the board. As much of a wait as that explains goes to that rank.
class Waits {
 public:
  Waits(const Group& group, Lane lane, std::vector<std::int64_t>& nanoseconds_by_rank)
      : group_(group), lane_(lane), charged_(nanoseconds_by_rank) {}

  // Before each pass over the call, and after it.
  void before_pass() {
    if (since_ != 0) catch_up();
  }
  void stalled(const Awaited& awaited);
  void moved() { since_ = 0; }

  // Before anything that may release another rank.
  void settle() {
    if (owed_ != 0) charge();
  }
  transport::Label label() {
    settle();
    return {worst_, 0};
  }
  void end_call() {
    settle();
    since_ = worst_ = 0;
  }

 private:
  void catch_up();
  void charge();
  void charge(int rank, std::int64_t nanoseconds);

  const Group& group_;
  Lane lane_;
  std::vector<std::int64_t>& charged_;

  Ticks since_ = 0;  // Zero unless the last pass stalled, which keeps awaited_.message alive.
  Awaited awaited_;
  std::int64_t owed_ = 0;
  // Each is a rank above a count of nanoseconds.
  std::uint64_t heard_ = 0;
  std::uint64_t worst_ = 0;
};

}  // namespace accl::runtime
