#include "runtime/health/blame.h"

#include <algorithm>
#include <utility>

#include "runtime/endpoint.h"
#include "runtime/group.h"
#include "runtime/health/note.h"
#include "runtime/health/verdict.h"
#include "runtime/monitor/monitor.h"

namespace accl::runtime {
namespace {

// One death fails many groups at once, and the first error says it all.
constexpr auto kTroubleBurst = std::chrono::milliseconds(200);
constexpr auto kTroubleMemory = std::chrono::minutes(10);
// In a larger group, only the ranks that are already connected hear of it.
constexpr int kMostRanksToCall = 32;
constexpr auto kLeavingTime = std::chrono::seconds(10);
constexpr auto kHindersAfter = std::chrono::milliseconds(200);
// In a circle of waits, a cause that has passed would otherwise go round for ever.
constexpr std::uint32_t kMostHops = 8;

std::vector<int> members_among(const Group& group, std::span<const transport::PeerId> endpoints) {
  std::vector<int> ranks;
  for (const transport::PeerId endpoint : endpoints) {
    if (const auto found = group.rank_of(endpoint)) ranks.push_back(*found);
  }
  return ranks;
}

}  // namespace

std::uint64_t Blame::calls_begun() const {
  return group_.history(Lane::kHost).number + group_.history(Lane::kDevice).number;
}

void Blame::fail_with(const Finding& finding, ErrorCode code, const std::string& message) {
  trace_to(finding.origins);
  throw Error(code, message, finding.ranks);
}

void Blame::carry_over(Finding& finding, const Group& other, std::span<const int> ranks,
                       const Origins& origins) const {
  std::vector<transport::PeerId> blamed;
  for (const int rank : ranks) {
    // A group that never formed knows none of its ranks.
    if (rank < other.size()) blamed.push_back(other.card(rank).endpoint);
  }
  finding.origins = origins;
  if (origins.front() == 0 && blamed.size() <= origins.size()) {
    std::ranges::copy(blamed, finding.origins.begin());
  }
  finding.ranks = members_among(group_, origins);
  if (finding.ranks.empty()) finding.ranks = members_among(group_, blamed);
}

void Blame::share_trouble(Group& failed, const Error& error) {
  const auto last = troubles_.find(group_.rank());
  if (last != troubles_.end() && Clock::now() - last->second.time < kTroubleBurst) return;
  Finding trouble{error.what()};
  carry_over(trouble, failed, error.ranks(), failed.health().blame().origins());
  on_trouble(group_.rank(), trouble);
  tell(trouble, group_.size() <= kMostRanksToCall);
}

Finding Blame::as_cause(const Error& error) const {
  Finding cause{error.what()};
  carry_over(cause, group_, error.ranks(), origins_);
  return cause;
}

Error Blame::follow(const Finding& cause, const Error& consequence) {
  std::vector<int> ranks = members_among(group_, cause.origins);
  if (ranks.empty()) ranks.assign(consequence.ranks().begin(), consequence.ranks().end());
  trace_to(cause.origins);
  return {consequence.code(), concat(consequence.what(), ", after this error: ", cause.text),
          std::move(ranks)};
}

void Blame::share_loss(int rank) {
  Finding fall = describe_fall(rank);
  fall.kind = Finding::Kind::kLost;
  if (!std::exchange(has_shared_loss_, true)) tell(fall, false);
  if (!group_.may_have_closed(rank)) share_death(fall);
}

// Each rank passes it on once, so it reaches those that had no link to the dead one.
void Blame::share_death(const Finding& death) {
  if (death_) return;
  death_ = death;
  group_.note_death();
  WireWriter note = start_note(Note::kDeath);
  write_finding(note, death);
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank() && !group_.has_departed(rank) &&
        group_.messenger().knows(group_.card(rank).endpoint)) {
      group_.send_note(rank, note);
    }
  }
}

void Blame::tell(const Finding& trouble, bool may_connect) const {
  WireWriter note = start_note(Note::kTrouble);
  write_finding(note, trouble);
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank == group_.rank() || group_.has_departed(rank)) continue;
    if (group_.messenger().knows(group_.card(rank).endpoint) ||
        (may_connect && std::ranges::count(trouble.ranks, rank) == 0)) {
      group_.send_note(rank, note);
    }
  }
}

void Blame::on_trouble(int rank, Finding error) {
  troubles_[rank] = {std::move(error), Clock::now(), calls_begun()};
}

void Blame::tick(Clock::time_point now) {
  const auto own = troubles_.find(group_.rank());
  if (own == troubles_.end() || has_shared_loss_ || now - own->second.time < kLeavingTime) return;
  const std::uint64_t ended = group_.endpoint().monitor().record().count();
  if (std::exchange(own->second.ended, ended).value_or(ended) == ended) return;
  troubles_.erase(own);
  tell({}, false);
}

// A rank that has since finished a collective with us has got over it.
Finding Blame::trouble_of(int rank) const {
  const auto found = troubles_.find(rank);
  if (found == troubles_.end()) return {};
  const Trouble& trouble = found->second;
  const auto departure = group_.departures().find(rank);
  // Closing a group first finishes its pending calls.
  const bool closed_at_once = departure != group_.departures().end() &&
                              departure->second.loss.empty() &&
                              departure->second.time - trouble.time < kLeavingTime;
  const bool went_on = calls_begun() > trouble.calls + (rank == group_.rank() ? 0 : 1);
  const bool is_over = (went_on && !closed_at_once) || Clock::now() - trouble.time > kTroubleMemory;
  return is_over ? Finding{} : trouble.error;
}

bool Blame::fell_before(int rank, int other) const {
  const auto order = [&](int one) {
    return std::pair(!trouble_of(one).text.empty(), group_.departures().at(one).time);
  };
  return order(rank) < order(other);
}

Finding Blame::describe_fall(int rank) const {
  Finding trouble = trouble_of(rank);
  if (trouble.kind == Finding::Kind::kLost) return trouble;
  const Departure departure =
      group_.has_departed(rank) ? group_.departures().at(rank) : Departure();
  return {.text = concat(group_.describe(rank), " ", departure.what(),
                         trouble.text.empty() ? "" : ", after this error: ", trouble.text),
          .ranks = trouble.ranks.empty() ? std::vector{rank} : trouble.ranks,
          .origins = trouble.origins};
}

std::optional<Finding> Blame::find_lost(const Operation& operation, Clock::time_point now) const {
  if (group_.departures().empty()) return {};
  std::optional<int> needed;
  for (const int rank : awaited_by(operation)) {
    if (!group_.has_departed(rank) || now - group_.departures().at(rank).time < kDelay) continue;
    if (!needed || fell_before(rank, *needed)) needed = rank;
  }
  if (!needed) return {};
  // A launcher ends every rank soon after one has died, and leaves them no time to say why.
  int first = *needed;
  for (const auto& [rank, departure] : group_.departures()) {
    if (!departure.loss.empty() && fell_before(rank, first)) first = rank;
  }
  Finding fall = describe_fall(first);
  if ((first != *needed || fall.kind == Finding::Kind::kLost) && operation.call() == nullptr) {
    fall.text += concat(", and then ", group_.describe(*needed), " ",
                        group_.departures().at(*needed).what());
  }
  return fall;
}

std::optional<Finding> Blame::find_first_gone(Clock::time_point time) const {
  std::optional<int> first;
  for (const auto& [rank, departure] : group_.departures()) {
    if (departure.time < time && (!first || fell_before(rank, *first))) first = rank;
  }
  return first ? std::optional(describe_fall(*first)) : std::nullopt;
}

Finding Blame::own_hindrance() const {
  // A receive may be posted long ahead, so a collective says more.
  const auto order = [](const Operation& one) {
    return std::pair(one.call() == nullptr, one.still_since);
  };
  const Clock::time_point now = Clock::now();
  const Operation* oldest = nullptr;
  const Group* its_group = nullptr;
  for (const auto& group : group_.endpoint().groups()) {
    group->for_each_running([&](const Operation& operation) {
      if (operation.moved || now - operation.still_since < kHindersAfter) return;
      if (oldest != nullptr && order(*oldest) <= order(operation)) return;
      oldest = &operation;
      its_group = group.get();
    });
  }
  if (oldest == nullptr) {
    Finding trouble = trouble_of(group_.rank());
    if (!trouble.text.empty()) trouble.cause = std::exchange(trouble.text, "has had an error");
    return trouble;
  }
  Finding hindrance{.text = "is waiting in " + its_group->describe(*oldest)};
  if (oldest->stall && oldest->stall->finding.hops < kMostHops) {
    const Finding& finding = oldest->stall->finding;
    hindrance.hops = finding.hops + 1;
    if (finding.cause.empty()) return hindrance;
    carry_over(hindrance, *its_group, finding.ranks, finding.origins);
    hindrance.cause = finding.hops == 0 ? concat(its_group->describe(*oldest), ": ", finding.cause)
                                        : finding.cause;
  }
  return hindrance;
}

}  // namespace accl::runtime
