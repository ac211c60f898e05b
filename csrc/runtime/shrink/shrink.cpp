// Communicator::shrink: the caller's side of an Election, and the forming of the group it decides.

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "accl/communicator.h"
#include "base/settings.h"
#include "runtime/member.h"
#include "runtime/shrink/election.h"

namespace accl {
namespace runtime {
namespace {

// On top of the patience, for ranks that have agreed but are still connecting.
constexpr auto kFormingTime = std::chrono::seconds(3);

Motion checked_motion(const Group& group, const ShrinkOptions& options) {
  const auto refuse = [&](const auto&... parts) {
    fail(ErrorCode::kInvalidArgument, group.place("shrink"), ": ", parts...);
  };
  if (options.min_size < 0 || options.min_size > group.size()) {
    refuse("min_size must be 0 to ", group.size(), ", not ", options.min_size);
  }
  if (options.patience.count() <= 0) refuse("the patience must be above 0");
  if (!options.exclude) return {};
  if (options.min_size != 0) refuse("min_size has no meaning beside a list of ranks to exclude");
  std::vector<int> excluded = *options.exclude;
  std::ranges::sort(excluded);
  for (const int rank : excluded) {
    if (rank < 0 || rank >= group.size()) {
      refuse("excluded rank ", rank, " is out of range for a group of ", group.size());
    }
    if (rank == group.rank()) refuse("rank ", rank, " is excluded, so it must not make this call");
  }
  if (const auto twice = std::ranges::adjacent_find(excluded); twice != excluded.end()) {
    refuse("rank ", *twice, " is excluded twice");
  }
  return {.exact = true, .excluded = std::move(excluded)};
}

// Ranks that have noticed nothing come to the shrink only when one of their calls fails.
void call_off(Group& group) {
  group.endpoint().run([&] {
    std::vector<int> gone;
    for (const auto& [rank, departure] : group.departures()) gone.push_back(rank);
    const std::string text = concat("group \"", group.config().name, "\" is being shrunk by ",
                                    group.describe(group.rank()));
    group.fail(gone.empty() ? Error(ErrorCode::kAborted, text)
                            : Error(ErrorCode::kPeerLost,
                                    concat(text, ", having lost ", describe_ranks(gone)), gone),
               true);
    group.show_error();
    group.give_up();
  });
}

// What only the old group's links can tell of the new one's ranks, since it may have none yet.
std::optional<Error> find_loss(Group& old, const Group& fresh, const std::vector<int>& members,
                               Clock::duration patience) {
  Postbox& postbox = old.postbox();
  if (const std::optional<Error>& ending = postbox.ending()) {
    const auto own = std::ranges::find(members, old.rank()) - members.begin();
    return Error(ending->code(), ending->what(), {static_cast<int>(own)});
  }
  for (int place = 0; place < std::ssize(members); ++place) {
    const int rank = members[place];
    const auto blame = [&](ErrorCode code, const std::string& what) {
      const std::string who = describe_rank(place, old.card(rank));
      return Error(code, concat(fresh.place("start-up"), ": ", who, " ", what), {place});
    };
    if (old.has_departed(rank)) {
      const std::string& loss = old.departures().at(rank).loss;
      if (!loss.empty()) return blame(ErrorCode::kPeerLost, loss);
    } else if (rank != old.rank() && old.is_local(rank)) {
      postbox.ask(rank, Clock::now());
      if (Clock::now() - *postbox.heard().at(rank).unanswered_since > patience) {
        return blame(ErrorCode::kTimeout, "gave no answer (frozen)");
      }
    }
  }
  return {};
}

class Shrink {
 public:
  Shrink(Member& parent, const Motion& motion) : parent_(parent), group_(parent.group()) {
    drive([&] { motion_ = group_.postbox().open(motion); });
  }
  Shrink(const Shrink&) = delete;
  Shrink& operator=(const Shrink&) = delete;
  ~Shrink() {
    drive([&] { group_.postbox().close(); });
  }

  Decision agree(const ShrinkOptions& options) {
    if (!motion_.exact || group_.failed()) call_off(group_);
    // A frozen neighbour may yet write to the staging memory of a failed group's CUDA calls.
    const bool in_doubt = group_.failed() && group_.arena(group_.rank()).gpu() != 0;
    const auto endpoint = Endpoint::of_this_thread(in_doubt ? &group_.endpoint() : nullptr,
                                                   group_.endpoint().is_for_gloo());
    if (group_.topology().host_count() > 1)
      endpoint->listen(group_.card(group_.rank()).contact.reach());
    Config config = options.config.value_or(group_.config());
    if (!options.config) config.name += "/shrunk";
    const Election::Rules rules{motion_, options.min_size, bounded(options.patience),
                                bounded(duration_setting("ACCL_TIMEOUT").value_or(config.timeout))};
    forming_time_ = std::chrono::ceil<std::chrono::milliseconds>(
        motion_.exact ? rules.timeout : rules.patience + kFormingTime);
    std::optional<Election> election;
    drive([&] { election.emplace(group_, rules); });
    for (std::optional<Decision> decision;;) {
      const std::uint32_t ballot = election->ballot();
      // Made before the bid, after which the new group's messages may arrive.
      if (!candidates_.contains(ballot)) {
        candidates_[ballot] = std::make_unique<Member>(endpoint, id_for(ballot), config);
        drive([&] { election->bid(endpoint->card()); });
      }
      drive([&] { decision = election->step(); });
      if (decision) return *decision;
      if (election->ballot() != ballot) continue;
      group_.endpoint().engine().wait(group_.postbox().news(), Engine::kTick);
      if (config.interrupt) config.interrupt();
    }
  }

  std::unique_ptr<Member> form(const Decision& decision) {
    std::unique_ptr<Member> child = std::move(candidates_[decision.ballot]);
    const auto rank = std::ranges::find(decision.members, group_.rank()) - decision.members.begin();
    if (!child || rank == std::ssize(decision.members) ||
        decision.cards[rank].endpoint != child->endpoint()->card().endpoint) {
      fail_for({group_.rank()}, ErrorCode::kAborted, group_.place("shrink"), ": ",
               group_.describe(group_.rank()), " came after ", describe_ranks(decision.members),
               " had agreed on the new group");
    }
    drive([&] { group_.postbox().on_tick = watch_over(*child, decision.members); });
    std::vector<Card> cards = decision.cards;
    cards.front().profile = group_.card(0).profile;
    // Only start-up can find out who shares a host.
    for (std::size_t place = 0; place < cards.size(); ++place)
      cards[place].host = group_.card(decision.members[place]).host;
    try {
      child->form(static_cast<int>(rank), std::move(cards), parent_.seat());
      child->run({.signature = {.collective = Collective::kBarrier}}, {.timeout = forming_time_});
    } catch (const Error&) {
      if (!child->group().failed()) throw;
      // Passing the barrier would have shown that all know the decision. They must learn it before
      // they hear that we have closed the old group.
      drive([&] {
        if (group_.postbox().left_out()) throw *group_.postbox().left_out();
        group_.postbox().tell(decision.members, decision);
      });
    }
    return child;
  }

 private:
  void drive(const std::function<void()>& task) { group_.endpoint().run(task); }

  // Groups of different ballots may have different ranks, so they must never hear each other.
  std::uint64_t id_for(std::uint32_t ballot) const {
    std::uint64_t id =
        hash_of(hash_text("shrink", group_.id()), motion_.exact, motion_.number, ballot);
    for (const int rank : motion_.excluded) id = hash_of(id, rank);
    return id;
  }

  std::function<void()> watch_over(const Member& child, const std::vector<int>& members) const {
    return [this, members, endpoint = child.endpoint(), fresh = child.group().shared_from_this()] {
      const std::optional<Error> error = find_loss(group_, *fresh, members, forming_time_);
      if (!error) return;
      endpoint->engine().post([fresh, error] {
        if (fresh->size() != 0) fresh->fail(*error, true);
      });
    };
  }

  Member& parent_;
  Group& group_;
  Motion motion_;
  std::chrono::milliseconds forming_time_{};
  std::map<std::uint32_t, std::unique_ptr<Member>> candidates_;
};

}  // namespace
}  // namespace runtime

Communicator Communicator::shrink(const ShrinkOptions& options) {
  member_->endpoint()->check_process();
  runtime::Shrink shrink(*member_, runtime::checked_motion(member_->group(), options));
  runtime::Decision decision = shrink.agree(options);
  std::unique_ptr<runtime::Member> child = shrink.form(decision);
  return {std::move(child), std::move(decision.members)};
}

}  // namespace accl
