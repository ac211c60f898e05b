// The part of the verdict that says who holds a call up.

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "runtime/diagnose/verdict.h"

namespace accl::runtime {
namespace {

// Sorts the ranks that a call lacks into those at fault, and those that are held up themselves.
class Suspects {
 public:
  Suspects(const Membership& members, const Statuses& statuses)
      : members_(members), statuses_(statuses) {}

  // Null for a rank that has gone or is silent, which is then on the list.
  const RankStatus* status_of(int rank) {
    if (members_.has_departed(rank)) {
      at_fault_[members_.departures().at(rank).what()].push_back(rank);
      return nullptr;
    }
    const auto answer = statuses_.find(rank);
    if (answer != statuses_.end()) return &answer->second;
    silent_.push_back(rank);
    return nullptr;
  }

  void add(int rank, const std::string& action) {
    const Finding& hindrance = statuses_.at(rank).hindrance;
    if (hindrance.text.empty()) {
      const std::string& place = statuses_.at(rank).main_thread;
      at_fault_[place.empty() ? action : concat(action, ", and is at ", place)].push_back(rank);
      return;
    }
    held_up_[concat(action, ", and ", hindrance.text)].push_back(rank);
    const auto distance = [](const Finding& one) { return std::pair(one.cause.empty(), one.hops); };
    if (chain_ == nullptr || distance(hindrance) < distance(*chain_)) chain_ = &hindrance;
    // The cause may be no member of this group.
    if (hindrance.ranks.empty()) behind_.insert(rank);
    behind_.insert(hindrance.ranks.begin(), hindrance.ranks.end());
  }

  // `otherwise` is the text if there is no suspect.
  Finding finding(std::string otherwise) const {
    if (silent_.empty() && at_fault_.empty()) {
      if (chain_ == nullptr) return {.text = otherwise, .cause = std::move(otherwise)};
      return {list_actions(members_, held_up_),
              {behind_.begin(), behind_.end()},
              Finding::Kind::kBehind,
              chain_->cause,
              std::max(chain_->hops, 1U),
              chain_->origins,
              chain_->waits};
    }
    const std::string text =
        concat(describe_silent(), silent_.empty() || at_fault_.empty() ? "" : ", ",
               list_actions(members_, at_fault_));
    std::vector<int> ranks = doers(at_fault_, members_.size());
    // Those that left in good order beside a silent rank have most likely given up on it.
    std::erase_if(ranks, [&](int rank) {
      return !silent_.empty() && members_.has_departed(rank) &&
             members_.departures().at(rank).loss.empty();
    });
    if (is_alone()) {
      ranks.push_back(members_.rank());
    } else {
      ranks.insert(ranks.end(), silent_.begin(), silent_.end());
    }
    return {text, std::move(ranks),
            silent_.empty() ? Finding::Kind::kBehind : Finding::Kind::kSilent, text};
  }

 private:
  // Between two hosts there is no telling which is cut off.
  bool is_alone() const {
    const auto elsewhere =
        std::ranges::count_if(silent_, [&](int rank) { return !members_.is_local(rank); });
    return members_.topology().host_count() > 2 &&
           elsewhere + std::ssize(members_.local_ranks()) == members_.size();
  }

  std::string describe_silent() const {
    if (silent_.empty()) return {};
    if (!is_alone()) return name_ranks(members_, silent_) + " gave no answer (frozen or cut off)";
    return concat(members_.describe(members_.rank()),
                  " is cut off, or all the other hosts are frozen");
  }

  const Membership& members_;
  const Statuses& statuses_;
  std::vector<int> silent_;
  Actions at_fault_;
  Actions held_up_;
  std::set<int> behind_;  // Those that hold them up.
  const Finding* chain_ = nullptr;
};

// Two ranks that both answer the status query, though one gets no answer from the other.
std::optional<Finding> find_broken_pair(const Membership& members, const Statuses& statuses) {
  for (const auto& [rank, status] : statuses) {
    for (const int other : status.unreachable) {
      if (!statuses.contains(other)) continue;
      const auto [low, high] = std::minmax(rank, other);
      const std::string text = concat(members.describe(low), " and ", members.describe(high),
                                      " cannot reach each other; check the network");
      return Finding{text, {low, high}, Finding::Kind::kBehind, text};
    }
  }
  return {};
}

// Ranks that have gone on to later calls wait for this one too. Null if none is running.
const CallStatus* oldest_running(const Statuses& statuses, MemoryType memory) {
  const CallStatus* oldest = nullptr;
  for (const RankStatus& status : std::views::values(statuses)) {
    const CallStatus& one = in(status, memory);
    if (one.running != 0 && (oldest == nullptr || one.number < oldest->number)) oldest = &one;
  }
  return oldest;
}

}  // namespace

std::vector<int> awaited_by(const Operation& operation) {
  std::vector<int> awaited = operation.needed();
  std::ranges::sort(awaited);
  awaited.erase(std::ranges::unique(awaited).begin(), awaited.end());
  return awaited;
}

CallSite site_of(const Operation& operation) {
  if (operation.call() != nullptr) return operation.call()->origin.site;
  return operation.transfers().empty() ? CallSite::kUnknown
                                       : operation.transfers().front().origin.site;
}

std::string describe_wait(const Membership& members, const Operation& operation) {
  return clipped(
      concat(members.describe(members.rank()), " waits in ", members.place(operation.describe())));
}

std::optional<MissedCall> find_call_not_made(const Membership& members, const Statuses& statuses) {
  for (const MemoryType memory : {MemoryType::kHost, MemoryType::kDevice}) {
    const CallStatus* call = oldest_running(statuses, memory);
    if (call == nullptr) continue;
    MissedCall missed{members.place(describe_call(call->signature, memory, call->number))};
    for (const auto& [rank, status] : statuses) {
      // A kernel may have run a call that its CPU still expects.
      if (in(status, memory).number < call->number && in(status, memory).expected == 0) {
        missed.ranks.push_back(rank);
      }
    }
    if (!missed.ranks.empty()) return missed;
  }
  return {};
}

Finding find_laggards(const Membership& members, const Statuses& statuses, MemoryType memory) {
  const CallStatus* call = oldest_running(statuses, memory);
  Suspects suspects(members, statuses);
  for (int rank = 0; rank < members.size(); ++rank) {
    const RankStatus* status = suspects.status_of(rank);
    if (status == nullptr || call == nullptr) continue;
    const CallStatus& last = in(*status, memory);
    if (last.number >= call->number) continue;
    const bool may_be_queued = memory == MemoryType::kDevice && last.expected != 0;
    suspects.add(
        rank, concat("did not make this call",
                     may_be_queued ? " or its stream has not reached it" : "", " (last operation: ",
                     last.number == 0 ? "none" : describe_call(last.signature, memory, last.number),
                     ")"));
  }
  Finding finding =
      suspects.finding(concat("every rank has made the call, but no data moves",
                              members.topology().host_count() > 1 ? "; check the network" : ""));
  if (finding.kind != Finding::Kind::kNobody) return finding;
  return find_broken_pair(members, statuses).value_or(finding);
}

Finding find_unmatched(const Membership& members, const Statuses& statuses,
                       const std::vector<int>& peers) {
  Suspects suspects(members, statuses);
  for (const int rank : peers) {
    if (suspects.status_of(rank) != nullptr) suspects.add(rank, "made no matching call");
  }
  return suspects.finding({});
}

}  // namespace accl::runtime
