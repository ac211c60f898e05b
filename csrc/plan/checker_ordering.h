#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "plan/checker_subject.h"

namespace accl::plan::checker {

class Ordering;

// Vector clocks: for each step, how many of each rank's steps are sure to have run with it.
class Clocks {
 public:
  // Whether `earlier` has run once `later` has. A step follows itself.
  bool follows(Event later, Event earlier) const;

 private:
  friend class Ordering;
  explicit Clocks(const Ordering& ordering) : ordering_(ordering) {}

  const Ordering& ordering_;
  std::vector<int> counts_;
};

// Pairs sends with receives and signals with waits, and finds an order in which all steps can run.
//
// Receives are posted when a slice starts, so a paired send is always received, even if it needs
// the receiver's grant. One slice that ends therefore retires, and frees its slot for the next.
class Ordering {
 public:
  // Rejects steps without a partner, and deadlocks.
  explicit Ordering(const Subject& subject);

  std::span<const Event> schedule() const { return schedule_; }
  // A wait's signal, a receive's send, or a send's receive.
  Event partner(Event event) const { return partners_[number(event)]; }
  // Numbers all ranks' steps from 0.
  std::size_t number(Event event) const { return first_numbers_[event.rank] + event.step; }

  // The order that is left in a slice that holds only some pieces, and skips the others' steps.
  Clocks clocks(const std::function<bool(const Piece&)>& is_present) const;

 private:
  friend class Clocks;
  void pair_signals();
  void pair_messages();
  void find_schedule();

  const Subject& subject_;
  std::vector<Event> events_;
  std::vector<std::size_t> first_numbers_;
  std::vector<Event> partners_;
  std::vector<Event> schedule_;
};

}  // namespace accl::plan::checker
