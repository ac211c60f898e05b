#include "runtime/diagnose/blame.h"

#include <algorithm>
#include <utility>

#include "runtime/core/control_plane.h"
#include "runtime/diagnose/monitor.h"
#include "runtime/diagnose/verdict.h"
#include "runtime/diagnose/watchdog.h"

namespace accl::runtime {
namespace {

// One death fails many groups at once, and the first error says it all.
constexpr auto kTroubleBurst = std::chrono::milliseconds(200);
constexpr auto kTroubleMemory = std::chrono::minutes(10);
// In a larger group, only the ranks that are already connected hear of it.
constexpr int kMostRanksToCall = 32;
constexpr auto kLeavingTime = std::chrono::seconds(10);
constexpr auto kHindersAfter = std::chrono::milliseconds(200);

}  // namespace

// A program may escape or shorten the error that it quotes. What counts is the end, with the cause.
bool quotes(std::string_view reason, const Finding& trouble) {
  std::string_view end = trouble.text;
  end.remove_prefix(end.size() - std::min<std::size_t>(end.size(), 32));
  return reason.find(end) != std::string_view::npos;
}

std::uint64_t Blame::calls_begun() const {
  return calls_.history(MemoryType::kHost).number + calls_.history(MemoryType::kDevice).number;
}

void Blame::fail_with(const Finding& finding, ErrorCode code, const std::string& message) {
  status_.trace_to(finding.origins);
  throw Error(code, message, finding.ranks);
}

void Blame::share_trouble(const Membership& failed, const Finding& error) {
  const auto last = troubles_.find(members_.rank());
  if (last != troubles_.end() && Clock::now() - last->second.time < kTroubleBurst) return;
  const Finding trouble = carry_over(error, failed, members_);
  on_trouble(members_.rank(), trouble);
  tell(trouble, members_.size() <= kMostRanksToCall);
}

void Blame::share_loss(int rank) {
  Finding fall = describe_fall(rank);
  fall.kind = Finding::Kind::kLost;
  if (!std::exchange(has_shared_loss_, true)) tell(fall, false);
  if (!control_.may_have_closed(rank)) share_death(fall);
}

// Each rank passes it on once, so it reaches those that had no link to the dead one.
void Blame::share_death(const Finding& death) {
  if (death_) return;
  death_ = death;
  knows_of_death_ = true;
  WireWriter note = start_note(Note::kDeath);
  write_finding(note, death);
  control_.broadcast(note);
}

void Blame::tell(const Finding& trouble, bool may_connect) const {
  WireWriter note = start_note(Note::kTrouble);
  write_finding(note, trouble);
  control_.broadcast(
      note, [&](int rank) { return may_connect && std::ranges::count(trouble.ranks, rank) == 0; });
}

void Blame::on_trouble(int rank, Finding error) {
  troubles_[rank] = {std::move(error), Clock::now(), calls_begun()};
}

void Blame::tick(Clock::time_point now) {
  const auto own = troubles_.find(members_.rank());
  if (own == troubles_.end() || has_shared_loss_ || now - own->second.time < kLeavingTime) return;
  const std::uint64_t ended = monitor_.record().count();
  if (std::exchange(own->second.ended, ended).value_or(ended) == ended) return;
  troubles_.erase(own);
  tell({}, false);
}

// A rank that has since finished a collective with us has got over it.
Finding Blame::trouble_of(int rank) const {
  const auto found = troubles_.find(rank);
  if (found == troubles_.end()) return {};
  const Trouble& trouble = found->second;
  const auto departure = members_.departures().find(rank);
  // Closing a group first finishes its pending calls.
  const bool closed_at_once = departure != members_.departures().end() &&
                              departure->second.loss.empty() &&
                              departure->second.time - trouble.time < kLeavingTime;
  const bool went_on = calls_begun() > trouble.calls + (rank == members_.rank() ? 0 : 1);
  const bool is_over = (went_on && !closed_at_once) || Clock::now() - trouble.time > kTroubleMemory;
  return is_over ? Finding{} : trouble.error;
}

// Calls that were queued may have begun since, but a rank that quotes the error is not over it.
Finding Blame::own_trouble(std::string_view reason) const {
  const auto last = troubles_.find(members_.rank());
  const bool is_quoted = last != troubles_.end() && quotes(reason, last->second.error);
  return is_quoted ? last->second.error : trouble_of(members_.rank());
}

bool Blame::fell_before(int rank, int other) const {
  const auto order = [&](int one) {
    return std::pair(!trouble_of(one).text.empty(), members_.departures().at(one).time);
  };
  return order(rank) < order(other);
}

Finding Blame::describe_fall(int rank) const {
  Finding trouble = trouble_of(rank);
  if (trouble.kind == Finding::Kind::kLost) return trouble;
  const Departure departure =
      members_.has_departed(rank) ? members_.departures().at(rank) : Departure();
  return {.text = concat(members_.describe(rank), " ", departure.what(),
                         trouble.text.empty() ? "" : ", after this error: ", trouble.text),
          .ranks = trouble.ranks.empty() ? std::vector{rank} : trouble.ranks,
          .origins = trouble.origins};
}

std::optional<Finding> Blame::find_lost(const Operation& operation, Clock::time_point now) const {
  if (members_.departures().empty()) return {};
  std::optional<int> needed;
  for (const int rank : awaited_by(operation)) {
    if (!members_.has_departed(rank) || now - members_.departures().at(rank).time < kDelay)
      continue;
    if (!needed || fell_before(rank, *needed)) needed = rank;
  }
  if (!needed) return {};
  // A launcher ends every rank soon after one has died, and leaves them no time to say why.
  int first = *needed;
  for (const auto& [rank, departure] : members_.departures()) {
    if (!departure.loss.empty() && fell_before(rank, first)) first = rank;
  }
  Finding fall = describe_fall(first);
  if ((first != *needed || fall.kind == Finding::Kind::kLost) && operation.call() == nullptr) {
    fall.text += concat(", and then ", members_.describe(*needed), " ",
                        members_.departures().at(*needed).what());
  }
  return fall;
}

std::optional<Finding> Blame::find_first_gone(Clock::time_point time) const {
  std::optional<int> first;
  for (const auto& [rank, departure] : members_.departures()) {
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
  const Membership* its_group = nullptr;
  for (const Watchdog* group : monitor_.groups()) {
    group->calls().for_each_running([&](const Operation& operation) {
      if (operation.moved || now - operation.still_since < kHindersAfter) return;
      if (oldest != nullptr && order(*oldest) <= order(operation)) return;
      oldest = &operation;
      its_group = &group->members();
    });
  }
  if (oldest == nullptr) {
    Finding trouble = trouble_of(members_.rank());
    if (!trouble.text.empty()) trouble.cause = std::exchange(trouble.text, "has had an error");
    return trouble;
  }
  Finding hindrance{.text = "is waiting in " + its_group->place(oldest->describe())};
  hindrance.waits = {describe_wait(*its_group, *oldest)};
  if (oldest->stall) {
    for (const std::string& wait : oldest->stall->finding.waits) {
      if (wait == hindrance.waits.front() || hindrance.waits.size() == kMostHops) break;
      hindrance.waits.push_back(wait);
    }
  }
  if (oldest->stall && oldest->stall->finding.hops < kMostHops) {
    const Finding& finding = oldest->stall->finding;
    hindrance.hops = finding.hops + 1;
    if (finding.cause.empty()) return hindrance;
    const Finding carried = carry_over(finding, *its_group, members_);
    hindrance.ranks = carried.ranks;
    hindrance.origins = carried.origins;
    hindrance.cause = finding.hops == 0
                          ? concat(its_group->place(oldest->describe()), ": ", finding.cause)
                          : finding.cause;
  }
  return hindrance;
}

}  // namespace accl::runtime
