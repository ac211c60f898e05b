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
#include "runtime/comm/comm_impl.h"
#include "runtime/elastic/election.h"

namespace accl {
namespace runtime {
namespace {

// On top of the patience, for ranks that have agreed but are still connecting.
constexpr auto kFormingTime = std::chrono::seconds(3);

Proposal checked_proposal(const Membership& group, const ShrinkOptions& options) {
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
void call_off(CommState& state) {
  const Membership& group = state.members();
  state.status().engine().run([&] {
    std::vector<int> gone;
    for (const auto& [rank, departure] : group.departures()) gone.push_back(rank);
    const std::string text = concat("group \"", group.config().name, "\" is being shrunk by ",
                                    group.describe(group.rank()));
    state.fail(gone.empty() ? Error(ErrorCode::kAborted, text)
                            : Error(ErrorCode::kPeerLost,
                                    concat(text, ", having lost ", group.name(gone)), gone),
               true);
    state.status().mark_seen();
    state.give_up();
  });
}

// A group that failed while it formed may have no links to them yet.
void connect_neighbours(CommState& state, transport::ShmTransport& shm) {
  const Membership& group = state.members();
  for (const int rank : group.local_ranks()) {
    if (rank == group.rank() || state.context().segment.neighbour(rank) || group.has_departed(rank))
      continue;
    const PeerInfo& info = group.info(rank);
    try {
      shm.connect(info.worker, info.secret, group.local_ranks().size());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kPeerLost) throw;
      state.on_departure(info.worker, error.what());
    }
  }
}

// What only the old group's links can tell of the new one's ranks, since it may have none yet.
std::optional<Error> find_loss(CommState& state, const Membership& fresh,
                               const std::vector<int>& members, Clock::duration patience) {
  const Membership& old = state.members();
  ShrinkMailbox& mailbox = state.mailbox();
  if (const std::optional<Error>& ending = mailbox.ending()) {
    const auto own = std::ranges::find(members, old.rank()) - members.begin();
    return Error(ending->code(), ending->what(), {static_cast<int>(own)});
  }
  for (int place = 0; place < std::ssize(members); ++place) {
    const int rank = members[place];
    const auto blame = [&](ErrorCode code, const std::string& what) {
      const std::string who = old.describe(rank);
      return Error(code, concat(fresh.place("start-up"), ": ", who, " ", what), {place});
    };
    if (old.has_departed(rank)) {
      const std::string& loss = old.departures().at(rank).loss;
      if (!loss.empty()) return blame(ErrorCode::kPeerLost, loss);
    } else if (rank != old.rank() && old.is_local(rank)) {
      mailbox.ask(rank, Clock::now());
      if (Clock::now() - *state.control().silent_since(rank) > patience) {
        return blame(ErrorCode::kTimeout, "gave no answer (frozen)");
      }
    }
  }
  return {};
}

class Shrink {
 public:
  Shrink(CommImpl& parent, const Proposal& proposal)
      : parent_(parent), state_(parent.state()), group_(parent.members()) {
    on_engine([&] { proposal_ = state_.mailbox().open(proposal); });
  }
  Shrink(const Shrink&) = delete;
  Shrink& operator=(const Shrink&) = delete;
  ~Shrink() {
    on_engine([&] { state_.mailbox().close(); });
  }

  Decision agree(const ShrinkOptions& options) {
    if (!proposal_.exact || parent_.status().failed()) call_off(state_);
    const auto worker =
        Worker::of_this_thread(parent_.worker()->is_for_gloo(), parent_.worker()->trust());
    if (group_.topology().host_count() > 1)
      worker->listen(group_.info(group_.rank()).contact.reach());
    Config config = options.config.value_or(group_.config());
    if (!options.config) config.name += "/shrunk";
    const Election::Rules rules{proposal_, options.min_size, bounded(options.patience),
                                bounded(duration_setting("ACCL_TIMEOUT").value_or(config.timeout))};
    forming_time_ = std::chrono::ceil<std::chrono::milliseconds>(
        proposal_.exact ? rules.timeout : rules.patience + kFormingTime);
    std::optional<Election> election;
    on_engine([&] {
      election.emplace(group_, state_.control(), parent_.status(), state_.mailbox(), rules);
    });
    for (std::optional<Decision> decision;;) {
      const std::uint32_t ballot = election->ballot();
      // Made before the bid, after which the new group's messages may arrive.
      if (!candidates_.contains(ballot)) {
        candidates_[ballot] = std::make_unique<CommImpl>(worker, id_for(ballot), config);
        // The others have the parent's token already, and a link may not be encrypted.
        PeerInfo info = worker->info();
        if (info.worker == group_.own_info().worker) info.secret = {};
        on_engine([&] { election->bid(info); });
      }
      on_engine([&] {
        if (!parent_.status().is_closed) connect_neighbours(state_, parent_.worker()->shm());
        decision = election->step();
      });
      if (decision) return *decision;
      if (election->ballot() != ballot) continue;
      parent_.worker()->engine().wait(state_.mailbox().news(), ProgressEngine::kTick);
      if (config.interrupt) config.interrupt();
    }
  }

  std::unique_ptr<CommImpl> form(const Decision& decision) {
    std::unique_ptr<CommImpl> child = std::move(candidates_[decision.ballot]);
    const auto rank = std::ranges::find(decision.members, group_.rank()) - decision.members.begin();
    if (!child || rank == std::ssize(decision.members) ||
        decision.infos[rank].worker != child->worker()->info().worker) {
      fail_for({group_.rank()}, ErrorCode::kAborted, group_.place("shrink"), ": ",
               group_.describe(group_.rank()), " came after ", group_.name(decision.members),
               " had agreed on the new group");
    }
    on_engine([&] { state_.mailbox().on_tick = watch_over(*child, decision.members); });
    std::vector<PeerInfo> infos = decision.infos;
    infos.front().profile = group_.info(0).profile;
    // Only start-up can find out who shares a host.
    for (std::size_t place = 0; place < infos.size(); ++place) {
      infos[place].host = group_.info(decision.members[place]).host;
      if (const PeerInfo& old = group_.info(decision.members[place]);
          old.worker == infos[place].worker) {
        infos[place].secret = infos[place].contact.secret = old.secret;
      }
      infos[place].contact.has_seen_nat = group_.info(decision.members[place]).contact.has_seen_nat;
      infos[place].global_rank = group_.global_rank(decision.members[place]);
    }
    try {
      child->form(static_cast<int>(rank), std::move(infos), parent_.gpu_index());
      child->run({.signature = {.collective = Collective::kBarrier}}, {.timeout = forming_time_});
    } catch (const Error&) {
      if (!child->status().failed()) throw;
      // Passing the barrier would have shown that all know the decision. They must learn it before
      // they hear that we have closed the old group.
      on_engine([&] {
        if (state_.mailbox().left_out()) throw *state_.mailbox().left_out();
        state_.mailbox().tell(decision.members, decision);
      });
    }
    return child;
  }

 private:
  void on_engine(const std::function<void()>& task) { parent_.worker()->engine().run(task); }

  // Groups of different ballots may have different ranks, so they must never hear each other.
  std::uint64_t id_for(std::uint32_t ballot) const {
    std::uint64_t id =
        hash_of(hash_text("shrink", group_.id()), proposal_.exact, proposal_.number, ballot);
    for (const int rank : proposal_.excluded) id = hash_of(id, rank);
    return id;
  }

  std::function<void()> watch_over(const CommImpl& child, const std::vector<int>& members) const {
    return [this, members, worker = child.worker(), fresh = child.status().share(child.state())] {
      const std::optional<Error> error =
          find_loss(state_, fresh->members(), members, forming_time_);
      if (!error) return;
      worker->engine().post([fresh, error] {
        if (fresh->members().is_assigned()) fresh->fail(*error, true);
      });
    };
  }

  CommImpl& parent_;
  CommState& state_;
  const Membership& group_;
  Proposal proposal_;
  std::chrono::milliseconds forming_time_{};
  std::map<std::uint32_t, std::unique_ptr<CommImpl>> candidates_;
};

}  // namespace
}  // namespace runtime

Communicator Communicator::shrink(const ShrinkOptions& options) {
  comm_->worker()->engine().check_process();
  try {
    runtime::Shrink shrink(*comm_, runtime::checked_proposal(comm_->members(), options));
    runtime::Decision decision = shrink.agree(options);
    std::unique_ptr<runtime::CommImpl> child = shrink.form(decision);
    return {std::move(child), std::move(decision.members)};
  } catch (const Error& error) {
    throw error.with_global_ranks(global_ranks());
  }
}

}  // namespace accl
