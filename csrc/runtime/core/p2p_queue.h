#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "runtime/core/operation.h"

namespace accl::runtime {

// A group's pending host transfers. Only those that have news are advanced, so a pass costs the
// same however many are posted.
class P2pQueue {
 public:
  // The transfers that have finished since it was last taken.
  struct Progress {
    std::uint64_t earliest = std::numeric_limits<std::uint64_t>::max();  // By sequence.
    bool has_bulk = false;  // Whether one was too long to go eagerly.
  };

  void add(std::unique_ptr<Operation> operation);
  // Calls `step` on each transfer that is ready. Returns whether anything moved.
  bool advance(const std::function<bool(Operation&)>& step);
  bool is_ready() const { return !ready_.empty(); }
  bool empty() const { return pending_.empty(); }
  // The first posted that is unfinished, or with `sends_only`, that still has a send. May be null.
  const Operation* oldest(bool sends_only) const;
  // In posting order.
  void for_each(const std::function<void(Operation&)>& visit) const;
  Progress take_progress() { return std::exchange(progress_, {}); }
  void clear();

 private:
  std::map<std::uint64_t, std::unique_ptr<Operation>> pending_;
  std::set<std::uint64_t> sending_;
  std::vector<std::uint64_t> ready_;
  std::uint64_t posted_ = 0;
  Progress progress_;
};

}  // namespace accl::runtime
