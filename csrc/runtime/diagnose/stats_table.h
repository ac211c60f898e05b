#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <tuple>
#include <utility>

#include "accl/monitor.h"

namespace accl::runtime {

// The process's totals. Groups count for themselves, without locks, and post here when they close
// and when someone asks. Its rows are never removed, so their number is bounded instead.
class StatsTable {
 public:
  static StatsTable& of_process();

  // Returns the name that the group is counted under.
  std::string enter(const std::string& group, int rank, int size);
  void post(const CallStats& calls);
  void post(const PeerStats& peer);
  // Without the fields that tell of the present.
  Stats totals() const;

 private:
  mutable std::mutex mutex_;
  int rank_ = -1;
  int size_ = 0;
  std::set<std::string> groups_;
  std::map<std::tuple<std::string, std::string, bool>, CallStats> calls_;
  std::map<std::pair<int, std::string>, PeerStats> peers_;
};

}  // namespace accl::runtime
