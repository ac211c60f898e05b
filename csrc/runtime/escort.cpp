#include "runtime/escort.h"

#include <algorithm>
#include <utility>

#include "runtime/endpoint.h"
#include "runtime/group.h"

namespace accl::runtime {

Escort::Escort(Group& group, Call call, std::uint32_t rounds)
    : Operation(call.timeout), group_(group), call_(std::move(call)), rounds_(rounds) {}

std::string Escort::describe() const {
  return describe_call(call_.signature, Lane::kDevice, number_);
}

bool Escort::has_retired(int rank) const {
  return group_.marks(rank, Lane::kDevice).retired.reached(number_ + 1, 0);
}

std::vector<int> Escort::needed() const {
  std::vector<int> ranks;
  for (const int rank : group_.local_ranks()) {
    if (agreement_ && !has_retired(rank)) ranks.push_back(rank);
  }
  return ranks;
}

Awaited Escort::awaited() const {
  if (!agreement_->reached() || met_ == run_) return agreement_->awaited();
  for (const int rank : group_.local_ranks()) {
    if (!has_run(rank)) return {rank};
  }
  return {};
}

// In an all_to_all, a rank with less to move has fewer rounds.
bool Escort::has_run(int rank) const {
  return group_.marks(rank, Lane::kDevice).signals[0].reached(number_, run_) || has_retired(rank);
}

bool Escort::advance_rounds() {
  cuda::Gates& gates = group_.endpoint().gates();
  const std::uint32_t before = run_ + met_;
  if (run_ == met_ && read_gate(gates.copied_out) > run_) {
    group_.marks(group_.rank(), Lane::kDevice).signals[0].set(number_, ++run_);
  }
  const auto is_done = [&](int rank) { return has_run(rank); };
  // A neighbour that has failed may have put its slots to another use under us.
  if (met_ < run_ && agreement_->agreed() && std::ranges::all_of(group_.local_ranks(), is_done) &&
      !group_.neighbour_failed()) {
    write_gate(gates.may_copy_in, ++met_);
    write_gate(gates.may_copy_out, met_ + 1);
  }
  finished = read_gate(gates.copied_in) == rounds_;
  return run_ + met_ != before;
}

bool Escort::advance() {
  bool progressed = !agreement_;
  if (!agreement_) {
    number_ = agreement_.emplace(group_, *this, Tally{call_.balance, 0}, false).number();
  }
  progressed |= agreement_->advance();
  if (rounds_ != 0) {
    progressed |= advance_rounds();
  } else {
    // A rank may exit as soon as its stream is done, before its CPU has posted a notice. A kernel
    // ends only if its peers' greetings agreed.
    finished = (agreement_->agreed() || !group_.departures().empty()) &&
               logged_call_has_ended(group_.endpoint().gates());
  }
  if (finished) group_.marks(group_.rank(), Lane::kDevice).retired.set(number_ + 1, 0);
  if (progressed || finished) group_.ring_neighbours();
  return progressed || finished;
}

}  // namespace accl::runtime
