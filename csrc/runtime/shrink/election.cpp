#include "runtime/shrink/election.h"

#include <algorithm>
#include <utility>

#include "runtime/endpoint.h"
#include "runtime/group.h"

namespace accl::runtime {
namespace {

constexpr auto kCanvassEvery = std::chrono::milliseconds(200);
// An older bid may be that of a rank which has frozen since.
constexpr auto kBidLife = std::chrono::milliseconds(1000);
// A rank that has just woken must first hear what was decided meanwhile.
constexpr auto kWakingTime = std::chrono::milliseconds(500);
// A rank may be on its way from a shrink that has failed to the next.
constexpr auto kListPatience = std::chrono::milliseconds(2000);

std::string describe_motion(const Motion& motion) {
  if (!motion.exact) return "whoever is lost";
  return motion.excluded.empty() ? "no rank" : describe_ranks(motion.excluded);
}

// The ranks that are known not to make their calls, though they may answer.
std::vector<int> blamed_for_absence(const Group& group) {
  try {
    if (group.failed()) std::rethrow_exception(group.error());
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kTimeout) return {error.ranks().begin(), error.ranks().end()};
  }
  return {};
}

}  // namespace

Election::Election(Group& group, Rules rules)
    : group_(group),
      postbox_(group.postbox()),
      rules_(std::move(rules)),
      blamed_(blamed_for_absence(group)),
      now_(started_) {
  choose_ballot();
}

int Election::leader_of(std::uint32_t ballot) const {
  return static_cast<int>(ballot % static_cast<std::uint32_t>(group_.size()));
}

const Postbox::Heard& Election::heard(int rank) const {
  static const Postbox::Heard kNothing;
  const auto found = postbox_.heard().find(rank);
  return found == postbox_.heard().end() ? kNothing : found->second;
}

Election::Fate Election::fate_of(int rank) const {
  if (rank == group_.rank()) return Fate::kBidding;
  if (rules_.motion.excludes(rank)) return Fate::kExcluded;
  if (group_.has_departed(rank)) return Fate::kGone;
  const Postbox::Heard& news = heard(rank);
  const Clock::duration patience = rules_.motion.exact ? rules_.timeout : rules_.patience;
  if (news.unanswered_since && now_ - *news.unanswered_since > patience) return Fate::kSilent;
  if (!news.answered || now_ - *news.answered > kBidLife) return Fate::kAwaited;
  if (news.bid && news.bid->motion == rules_.motion) {
    return news.bid->ballot == ballot_ ? Fate::kBidding : Fate::kAwaited;
  }
  const bool is_blamed = std::ranges::binary_search(blamed_, rank);
  const Clock::duration waited = *news.answered - std::max(started_, postbox_.woke());
  return waited > (is_blamed ? patience : rules_.timeout) ? Fate::kAbsent : Fate::kAwaited;
}

// A group that failed while it formed may have no links to them yet.
void Election::connect_neighbours() {
  for (const int rank : group_.local_ranks()) {
    if (rank == group_.rank() || group_.neighbour(rank) || group_.has_departed(rank)) continue;
    const Card& card = group_.card(rank);
    try {
      group_.endpoint().shm().connect(card.endpoint, card.secret, group_.local_ranks().size());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kPeerLost) throw;
      group_.on_departure(card.endpoint, error.what());
    }
  }
}

// Returns whether it has changed.
bool Election::choose_ballot() {
  std::uint32_t ballot = ballot_;
  for (const auto& [rank, news] : postbox_.heard()) {
    if (news.bid && news.bid->motion == rules_.motion) ballot = std::max(ballot, news.bid->ballot);
  }
  while (is_out(leader_of(ballot))) ++ballot;
  return std::exchange(ballot_, ballot) != ballot;
}

Bid Election::own_bid() const {
  const std::vector<int> mute = group_.health().unreachable();
  Bid bid{rules_.motion, ballot_, *card_};
  for (int rank = 0; rank < group_.size(); ++rank) {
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
  const plan::Topology& topology = group_.topology();
  const std::vector<int> own = own_bid().unreachable;
  std::vector<int> cut_off;
  for (;;) {
    std::map<int, int, std::greater<>> reports;  // By host. The last loses a tie.
    for (const int rank : members) {
      for (const int other : rank == group_.rank() ? own : heard(rank).bid->unreachable) {
        const int host = topology.host_of(group_.is_local(other) ? rank : other);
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

void Election::bid(const Card& card) {
  card_ = card;
  postbox_.bid(own_bid());
  next_canvass_ = {};
}

// While the leader does not answer, ever more of those next in line are asked too. So the ranks of
// a lost host cost one wait, and not one each.
void Election::canvass() {
  if (now_ < next_canvass_) return;
  next_canvass_ = now_ + kCanvassEvery;
  postbox_.bid(own_bid());
  const auto ask = [&](int rank) {
    if (rank != group_.rank() && !rules_.motion.excludes(rank)) postbox_.ask(rank, now_);
  };
  for (int ahead = 0; ahead < reach_; ++ahead) {
    const int rank = leader_of(ballot_ + ahead);
    if (rank == group_.rank()) {
      for (int other = 0; other < group_.size(); ++other) ask(other);
      return;
    }
    const bool answers = heard(rank).answered && !heard(rank).unanswered_since && !is_out(rank);
    ask(rank);
    if (answers) return;
  }
  reach_ = std::min(2 * reach_, group_.size());
}

// The ranks of a sound group may be in different shrinks for a while, and get to this one later.
void Election::check_lists() {
  const auto differs = [&](const auto& entry) {
    const std::optional<Bid>& bid = entry.second.bid;
    return bid && bid->motion != rules_.motion && !bid->motion.excludes(group_.rank()) &&
           !is_out(entry.first);
  };
  const auto other = std::ranges::find_if(postbox_.heard(), differs);
  if (!group_.failed() || other == postbox_.heard().end()) {
    differing_since_.reset();
    return;
  }
  if (!differing_since_) differing_since_ = now_;
  if (now_ - *differing_since_ < kListPatience) return;
  const Motion& theirs = other->second.bid->motion;
  refuse({ErrorCode::kMismatch,
          concat(group_.place("shrink"), ": ", group_.describe(group_.rank()), " leaves out ",
                 describe_motion(rules_.motion), ", ", group_.describe(other->first),
                 " leaves out ", describe_motion(theirs),
                 theirs.number == rules_.motion.number ? "" : " (one has shrunk it more often)",
                 "; with no list, all agree on who is lost"),
          {group_.rank(), other->first}});
}

void Election::refuse(const Error& error) {
  for (const auto& [rank, news] : postbox_.heard()) {
    if (!news.bid || news.bid->motion.excludes(group_.rank())) continue;
    if (news.bid->motion == rules_.motion || error.code() == ErrorCode::kMismatch) {
      postbox_.refuse(rank, news.bid->motion, error);
    }
  }
  throw error;
}

std::optional<Decision> Election::follow() {
  const bool leads = leader_of(ballot_) == group_.rank();
  for (const auto& [rank, news] : postbox_.heard()) {
    const bool from_leader = rank == leader_of(ballot_);
    if (news.decided && (leads || from_leader)) return postbox_.decision_of(*news.decided);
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
  if (fate == Fate::kGone) why = group_.departures().at(first).what();
  if (missing.size() == 1) return concat(group_.describe(first), " ", why);
  return concat(describe_ranks(missing), " are lost, and of these ", group_.describe(first), " ",
                why);
}

void Election::check_enough(const std::vector<int>& members, const std::vector<int>& missing) {
  const auto count = std::ssize(members);
  std::string advice;
  if (rules_.motion.exact) {
    advice = "A shrink with a list needs every rank that is not on it";
  } else if (rules_.min_size != 0) {
    if (count >= rules_.min_size) return;
    advice = concat("That leaves ", count, ", and min_size is ", rules_.min_size);
  } else {
    std::vector<int> rivals = missing;
    std::erase_if(rivals, [&](int rank) { return postbox_.saw_it_go(rank); });
    if (count > std::ssize(rivals)) return;
    if (count == std::ssize(rivals) && members.front() < rivals.front()) return;
    advice = concat("That leaves ", count, " of ", group_.size(), " ranks, and the others may ",
                    "have gone on without them; to go on all the same, set min_size");
  }
  if (missing.empty()) return;
  const bool any_gone =
      std::ranges::any_of(missing, [&](int rank) { return group_.has_departed(rank); });
  refuse({any_gone ? ErrorCode::kPeerLost : ErrorCode::kTimeout,
          concat(group_.place("shrink"), ": ", describe_missing(missing), ". ", advice), missing});
}

std::optional<Decision> Election::lead() {
  if (now_ - postbox_.woke() < kWakingTime) return {};
  Decision decision{rules_.motion, ballot_};
  std::vector<int> missing;
  for (int rank = 0; rank < group_.size(); ++rank) {
    const Fate fate = fate_of(rank);
    if (fate == Fate::kAwaited) return {};
    if (fate == Fate::kBidding) decision.members.push_back(rank);
    if (fate > Fate::kExcluded) missing.push_back(rank);
  }
  // A rank that has just woken, or a link that has just come back, needs time to answer its pings.
  if (const std::vector<int> cut_off = find_cut_off(decision.members);
      !cut_off.empty() && !rules_.motion.exact) {
    if (!divided_since_) divided_since_ = now_;
    if (now_ - *divided_since_ < rules_.patience) return {};
    std::erase_if(decision.members,
                  [&](int rank) { return std::ranges::count(cut_off, rank) != 0; });
    missing.insert(missing.end(), cut_off.begin(), cut_off.end());
    std::ranges::sort(missing);
  }
  check_enough(decision.members, missing);
  for (const int rank : decision.members) {
    decision.cards.push_back(rank == group_.rank() ? *card_ : heard(rank).bid->card);
  }
  return decision;
}

std::optional<Decision> Election::step() {
  now_ = Clock::now();
  postbox_.clear_news();
  postbox_.tick(now_);
  if (postbox_.ending()) throw *postbox_.ending();
  if (group_.closed()) fail(ErrorCode::kAborted, group_.place("shrink"), ": the group was closed");
  connect_neighbours();
  std::optional<Decision> decision = follow();
  if (!decision && choose_ballot()) return {};
  const bool leads = leader_of(ballot_) == group_.rank();
  if (!decision) {
    canvass();
    check_lists();
    if (leads) decision = lead();
  }
  if (decision) {
    if (leads) postbox_.tell(decision->members, *decision);
    postbox_.adopt(*decision, leads);
  }
  return decision;
}

}  // namespace accl::runtime
