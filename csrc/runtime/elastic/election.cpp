#include "runtime/elastic/election.h"

#include <algorithm>
#include <utility>

namespace accl::runtime {
namespace {

constexpr auto kPollEvery = std::chrono::milliseconds(200);
// An older bid may be that of a rank which has frozen since.
constexpr auto kBidLife = std::chrono::milliseconds(1000);
// A rank that has just woken must first hear what was decided meanwhile.
constexpr auto kWakingTime = std::chrono::milliseconds(500);
// A rank may be on its way from a shrink that has failed to the next.
constexpr auto kListTimeout = std::chrono::milliseconds(2000);

std::string describe_proposal(const Membership& members, const Proposal& proposal) {
  if (!proposal.exact) return "whoever is lost";
  return proposal.excluded.empty() ? "no rank" : members.name(proposal.excluded);
}

// The ranks that are known not to make their calls, though they may answer.
std::vector<int> blamed_for_absence(const GroupStatus& status) {
  if (!status.failed() || status.failure().code() != ErrorCode::kTimeout) return {};
  return {status.failure().ranks().begin(), status.failure().ranks().end()};
}

}  // namespace

Election::Election(const Membership& members, ControlPlane& control, const GroupStatus& status,
                   ShrinkMailbox& mailbox, Rules rules)
    : members_(members),
      control_(control),
      status_(status),
      mailbox_(mailbox),
      rules_(std::move(rules)),
      blamed_(blamed_for_absence(status)),
      now_(started_) {
  choose_ballot();
}

int Election::leader_of(std::uint32_t ballot) const {
  return static_cast<int>(ballot % static_cast<std::uint32_t>(members_.size()));
}

const ShrinkMailbox::Heard& Election::heard(int rank) const {
  static const ShrinkMailbox::Heard kNothing;
  const auto found = mailbox_.heard().find(rank);
  return found == mailbox_.heard().end() ? kNothing : found->second;
}

Election::Fate Election::fate_of(int rank) const {
  if (rank == members_.rank()) return Fate::kBidding;
  if (rules_.proposal.excludes(rank)) return Fate::kExcluded;
  if (members_.has_departed(rank)) return Fate::kGone;
  const ShrinkMailbox::Heard& news = heard(rank);
  const Clock::duration patience = rules_.proposal.exact ? rules_.timeout : rules_.patience;
  const std::optional<Clock::time_point> silent = control_.silent_since(rank);
  if (silent && now_ - std::max(*silent, started_) > patience) return Fate::kSilent;
  if (!news.answered || now_ - *news.answered > kBidLife) return Fate::kAwaited;
  if (news.bid && news.bid->proposal == rules_.proposal) {
    return news.bid->ballot == ballot_ ? Fate::kBidding : Fate::kAwaited;
  }
  const bool is_blamed = std::ranges::binary_search(blamed_, rank);
  const Clock::duration waited = *news.answered - std::max(started_, control_.woke());
  return waited > (is_blamed ? patience : rules_.timeout) ? Fate::kAbsent : Fate::kAwaited;
}

// Returns whether it has changed.
bool Election::choose_ballot() {
  std::uint32_t ballot = ballot_;
  for (const auto& [rank, news] : mailbox_.heard()) {
    if (news.bid && news.bid->proposal == rules_.proposal)
      ballot = std::max(ballot, news.bid->ballot);
  }
  while (is_out(leader_of(ballot))) ++ballot;
  return std::exchange(ballot_, ballot) != ballot;
}

Bid Election::own_bid() const {
  const std::vector<int> mute = control_.unreachable();
  Bid bid{rules_.proposal, ballot_, *info_};
  for (int rank = 0; rank < members_.size(); ++rank) {
    const Fate fate = fate_of(rank);
    if (fate == Fate::kGone || fate == Fate::kSilent || std::ranges::binary_search(mute, rank)) {
      bid.unreachable.push_back(rank);
    }
  }
  return bid;
}

// Those of `members` that must go, so that the rest can all reach each other: the host that most
// ranks have lost, and so on. This rank's own host stays.
std::vector<int> Election::find_cut_off(std::vector<int> members) const {
  const plan::Topology& topology = members_.topology();
  const std::vector<int> own = own_bid().unreachable;
  std::vector<int> cut_off;
  for (;;) {
    std::map<int, int, std::greater<>> reports;  // By host. The last loses a tie.
    for (const int rank : members) {
      for (const int other : rank == members_.rank() ? own : heard(rank).bid->unreachable) {
        const int host = topology.host_of(members_.is_local(other) ? rank : other);
        if (topology.host_of(rank) != topology.host_of(other) &&
            std::ranges::binary_search(members, other)) {
          ++reports[host];
        }
      }
    }
    if (reports.empty()) return cut_off;
    const int worst = std::ranges::max_element(reports, {}, [](const auto& entry) {
                        return entry.second;
                      })->first;
    std::erase_if(members, [&](int rank) {
      if (topology.host_of(rank) == worst) cut_off.push_back(rank);
      return topology.host_of(rank) == worst;
    });
  }
}

void Election::bid(const PeerInfo& info) {
  info_ = info;
  mailbox_.bid(own_bid());
  next_poll_ = {};
}

// While the leader does not answer, ever more of those next in line are asked too. So the ranks of
// a lost host cost one wait, and not one each.
void Election::poll_ranks() {
  if (now_ < next_poll_) return;
  next_poll_ = now_ + kPollEvery;
  mailbox_.bid(own_bid());
  const auto ask = [&](int rank) {
    if (rank != members_.rank() && !rules_.proposal.excludes(rank)) mailbox_.ask(rank, now_);
  };
  for (int ahead = 0; ahead < reach_; ++ahead) {
    const int rank = leader_of(ballot_ + ahead);
    if (rank == members_.rank()) {
      for (int other = 0; other < members_.size(); ++other) ask(other);
      return;
    }
    const bool answers = heard(rank).answered && !control_.silent_since(rank) && !is_out(rank);
    ask(rank);
    if (answers) return;
  }
  reach_ = std::min(2 * reach_, members_.size());
}

// The ranks of a sound group may be in different shrinks for a while, and get to this one later.
void Election::check_lists() {
  const auto differs = [&](const auto& entry) {
    const std::optional<Bid>& bid = entry.second.bid;
    return bid && bid->proposal != rules_.proposal && !bid->proposal.excludes(members_.rank()) &&
           !is_out(entry.first);
  };
  const auto other = std::ranges::find_if(mailbox_.heard(), differs);
  if (!status_.failed() || other == mailbox_.heard().end()) {
    differing_since_.reset();
    return;
  }
  if (!differing_since_) differing_since_ = now_;
  if (now_ - *differing_since_ < kListTimeout) return;
  const Proposal& theirs = other->second.bid->proposal;
  refuse(
      {ErrorCode::kMismatch,
       concat(members_.place("shrink"), ": ", members_.describe(members_.rank()), " leaves out ",
              describe_proposal(members_, rules_.proposal), ", ", members_.describe(other->first),
              " leaves out ", describe_proposal(members_, theirs),
              theirs.number == rules_.proposal.number ? "" : " (one has shrunk it more often)",
              "; with no list, all agree on who is lost"),
       {members_.rank(), other->first}});
}

void Election::refuse(const Error& error) {
  for (const auto& [rank, news] : mailbox_.heard()) {
    if (!news.bid || news.bid->proposal.excludes(members_.rank())) continue;
    if (news.bid->proposal == rules_.proposal || error.code() == ErrorCode::kMismatch) {
      mailbox_.refuse(rank, news.bid->proposal, error);
    }
  }
  throw error;
}

std::optional<Decision> Election::follow() {
  const bool leads = leader_of(ballot_) == members_.rank();
  for (const auto& [rank, news] : mailbox_.heard()) {
    const bool from_leader = rank == leader_of(ballot_);
    if (news.decided && (leads || from_leader)) return mailbox_.decision_of(*news.decided);
    if (news.refusal && (from_leader || news.refusal->code() == ErrorCode::kMismatch)) {
      refuse(*news.refusal);
    }
  }
  return {};
}

std::string Election::describe_missing(const std::vector<int>& missing) const {
  const int first = missing.front();
  const Fate fate = fate_of(first);
  std::string why = fate == Fate::kSilent ? "gave no answer (frozen or cut off)"
                                          : "did not make the call in time";
  if (fate == Fate::kBidding) why = "cannot reach all of the others";
  if (fate == Fate::kGone) why = members_.departures().at(first).what();
  if (missing.size() == 1) return concat(members_.describe(first), " ", why);
  return concat(members_.name(missing), " are lost, and of these ", members_.describe(first), " ",
                why);
}

void Election::check_enough(const std::vector<int>& members, const std::vector<int>& missing) {
  const auto count = std::ssize(members);
  std::string advice;
  if (rules_.proposal.exact) {
    advice = "A shrink with a list needs every rank that is not on it";
  } else if (rules_.min_size != 0) {
    if (count >= rules_.min_size) return;
    advice = concat("That leaves ", count, ", and min_size is ", rules_.min_size);
  } else {
    std::vector<int> rivals = missing;
    std::erase_if(rivals, [&](int rank) { return mailbox_.saw_it_go(rank); });
    if (count > std::ssize(rivals)) return;
    if (count == std::ssize(rivals) && members.front() < rivals.front()) return;
    advice = concat("That leaves ", count, " of ", members_.size(), " ranks, and the others may ",
                    "have gone on without them; to go on all the same, set min_size");
  }
  if (missing.empty()) return;
  const bool any_gone =
      std::ranges::any_of(missing, [&](int rank) { return members_.has_departed(rank); });
  refuse({any_gone ? ErrorCode::kPeerLost : ErrorCode::kTimeout,
          concat(members_.place("shrink"), ": ", describe_missing(missing), ". ", advice),
          missing});
}

std::optional<Decision> Election::lead() {
  if (now_ - control_.woke() < kWakingTime) return {};
  Decision decision{rules_.proposal, ballot_};
  std::vector<int> missing;
  for (int rank = 0; rank < members_.size(); ++rank) {
    const Fate fate = fate_of(rank);
    if (fate == Fate::kAwaited) return {};
    if (fate == Fate::kBidding) decision.members.push_back(rank);
    if (fate > Fate::kExcluded) missing.push_back(rank);
  }
  // A rank that has just woken, or a link that has just come back, needs time to answer its pings.
  if (const std::vector<int> cut_off = find_cut_off(decision.members);
      !cut_off.empty() && !rules_.proposal.exact) {
    if (!divided_since_) divided_since_ = now_;
    if (now_ - *divided_since_ < rules_.patience) return {};
    std::erase_if(decision.members,
                  [&](int rank) { return std::ranges::count(cut_off, rank) != 0; });
    missing.insert(missing.end(), cut_off.begin(), cut_off.end());
    std::ranges::sort(missing);
  }
  check_enough(decision.members, missing);
  for (const int rank : decision.members) {
    decision.infos.push_back(rank == members_.rank() ? *info_ : heard(rank).bid->info);
  }
  return decision;
}

std::optional<Decision> Election::step() {
  now_ = Clock::now();
  mailbox_.clear_news();
  control_.tick(now_);
  mailbox_.tick(now_);
  if (mailbox_.ending()) throw *mailbox_.ending();
  if (status_.is_closed)
    fail(ErrorCode::kAborted, members_.place("shrink"), ": the group was closed");
  std::optional<Decision> decision = follow();
  if (!decision && choose_ballot()) return {};
  const bool leads = leader_of(ballot_) == members_.rank();
  if (!decision) {
    poll_ranks();
    check_lists();
    if (leads) decision = lead();
  }
  if (decision) {
    if (leads) mailbox_.tell(decision->members, *decision);
    mailbox_.adopt(*decision, leads);
  }
  return decision;
}

}  // namespace accl::runtime
