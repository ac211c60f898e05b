// Communicator::grow and Communicator::join.
//
// 1. The member that has the id, the sponsor, has its lobby invite the newcomers.
// 2. All go through an ordinary start-up, members on the workers that they have, and a barrier.
// 3. The members vote in the old group, which no newcomer can hold up.
// 4. A second barrier tells the newcomers that the vote has succeeded.

#include <algorithm>
#include <array>
#include <numeric>
#include <thread>
#include <utility>

#include "accl/communicator.h"
#include "base/settings.h"
#include "runtime/bootstrap/lobby.h"
#include "runtime/bootstrap/server.h"
#include "runtime/comm/arguments.h"
#include "runtime/comm/comm_impl.h"
#include "runtime/comm/join.h"

namespace accl {
namespace runtime {
namespace {

using std::chrono::milliseconds;
using Request = LobbyRequest::Kind;

constexpr auto kCallTime = milliseconds(1000);

milliseconds wait_of(std::optional<milliseconds> wait, const Config& config) {
  return bounded(wait.value_or(duration_setting("ACCL_TIMEOUT").value_or(config.timeout)));
}

void barrier_within(CommImpl& comm, milliseconds timeout) {
  comm.run({.signature = {.collective = Collective::kBarrier}}, {}, timeout);
}

std::vector<int> member_ranks(const Invitation& invitation) {
  std::vector<int> ranks(invitation.members());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

// A group that is shrunk and grown again and again keeps a short name.
std::string grown_name(std::string_view name) {
  while (name.ends_with("/shrunk") || name.ends_with("/grown"))
    name = name.substr(0, name.rfind('/'));
  return concat(name, "/grown");
}

// Returns once every rank has the new group.
std::unique_ptr<CommImpl> form_grown(const BootstrapId& bootstrap_id, const Invitation& invitation,
                                     int rank, Config config, std::shared_ptr<Worker> worker,
                                     std::function<void()> interrupt) {
  if (config.name.empty()) config.name = invitation.name;
  config.global_ranks = invitation.global_ranks;
  const Growing growing{std::move(worker), invitation.patience, invitation.gpu_indices,
                        std::move(interrupt)};
  std::unique_ptr<CommImpl> comm = join(id_of_attempt(bootstrap_id, invitation.attempt), rank,
                                        invitation.size(), config, &growing);
  barrier_within(*comm, invitation.patience);
  return comm;
}

// The members' side. An error that leaves the old group sound is thrown on all of them.
class Growth {
 public:
  Growth(CommImpl& parent, const char* call, const std::optional<UniqueId>& id,
         std::optional<milliseconds> timeout)
      : parent_(parent), group_(parent.members()), call_(call), id_(id), timeout_(timeout) {}

  int count_newcomers() {
    compare_intents({.is_counting = 1});
    return share<int>(sponsor_, [&] {
      return ask_lobby(request_for(Request::kCount, kCallTime)).read().get<int>();
    });
  }

  Invitation invite(int count, const GrowOptions& options) {
    config_ = options.config.value_or(group_.config());
    if (!options.config || config_.name.empty()) config_.name = grown_name(group_.config().name);
    const std::vector<Intent> intents =
        compare_intents({.wait_ms = wait_of(options.wait, config_).count(),
                         .patience_ms = options.patience.count(),
                         .count = count});
    if (count < 1 || count > kMostRanks - group_.size()) {
      throw refusal(ErrorCode::kInvalidArgument,
                    concat("the count must be 1 to ", kMostRanks - group_.size(), ", not ", count));
    }
    const Intent& terms = intents[sponsor_];
    if (terms.patience_ms <= 0)
      throw refusal(ErrorCode::kInvalidArgument, "the patience must be above 0");

    Invitation invitation{.patience = bounded(milliseconds(terms.patience_ms)),
                          .name = config_.name};
    invitation.global_ranks.assign(group_.global_ranks().begin(), group_.global_ranks().end());
    // No newcomer takes the number of a rank that was lost.
    int highest = 0;
    for (const Intent& intent : intents) {
      invitation.gpu_indices.push_back(intent.gpu_index);
      highest = std::max(highest, intent.highest_rank);
    }
    for (int more = 1; more <= count; ++more) invitation.global_ranks.push_back(highest + more);

    const auto venue = share<Venue>(sponsor_, [&] {
      LobbyRequest request = request_for(Request::kAdmit, milliseconds(terms.wait_ms));
      request.invitation = invitation;
      request.invitation.attempt = Token::random().words[0];
      admission_ = ask_lobby(request);
      admission_.read();
      return Venue{*id_, request.invitation.attempt};
    });
    id_ = venue.id;
    invitation.attempt = venue.attempt;
    return invitation;
  }

  std::unique_ptr<CommImpl> form(const Invitation& invitation) {
    std::unique_ptr<CommImpl> child;
    std::optional<Error> failure;
    on_engine([&] { mailbox().open(); });
    try {
      failure = attempt([&] {
        child = form_grown(BootstrapId::read(*id_), invitation, group_.rank(), config_,
                           parent_.worker(), [this] { watch(); });
      });
      admission_ = {};
      vote(failure);
    } catch (...) {
      on_engine([&] { mailbox().settle(false); });
      if (child) child->state().abort("the group has not grown", true);
      throw;
    }
    on_engine([&] { mailbox().settle(true); });
    confirm(*child, invitation.patience);
    if (group_.rank() == sponsor_) {
      attempt([&] {
        call_lobby(BootstrapId::read(*id_), trust(), request_for(Request::kClose, kCallTime), {});
      });
    }
    return child;
  }

 private:
  struct Intent {
    std::uint64_t id_hash = 0;  // Zero without an id.
    std::int64_t wait_ms = 0;
    std::int64_t patience_ms = 0;
    std::int32_t is_counting = 0;
    std::int32_t count = 0;
    std::int32_t gpu_index = 0;
    std::int32_t highest_rank = 0;
  };

  struct Venue {
    UniqueId id;
    std::uint64_t attempt = 0;
  };

  void on_engine(const std::function<void()>& task) { parent_.worker()->engine().run(task); }
  const transport::Trust& trust() const { return parent_.worker()->trust(); }
  GrowMailbox& mailbox() { return parent_.state().grow_mailbox(); }

  Error refusal(ErrorCode code, const std::string& why, std::vector<int> ranks = {}) const {
    return Error(code, concat(group_.place(call_), ": ", why), std::move(ranks))
        .with_global_ranks(group_.global_ranks());
  }

  // For waits outside the old group.
  void watch() {
    if (config_.interrupt) config_.interrupt();
    if (const std::exception_ptr error = parent_.error()) std::rethrow_exception(error);
  }

  // Returns the step's Error. Anything else is an interrupt, and the others must not wait for us.
  std::optional<Error> attempt(const std::function<void()>& step) {
    try {
      step();
    } catch (const Error& error) {
      return error;
    } catch (...) {
      parent_.state().abort("interrupted", false);
      throw;
    }
    return {};
  }

  // Once all have made the first call, a member that is late is waiting for a newcomer or for the
  // lobby. Those waits have limits of their own, and must not fail the old group.
  void run(Call&& call) {
    parent_.check_usable();
    call.waits_for_late_ranks = std::exchange(have_all_come_, true);
    parent_.run(std::move(call), {.timeout = timeout_});
  }

  template <typename Value>
  std::vector<Value> gather(Value own) {
    std::vector<Value> all(group_.size());
    CallBuilder builder(Collective::kAllGather, group_.rank(), group_.size());
    builder.set_input(Buffer{&own, sizeof own, DataType::kUInt8});
    builder.set_output(std::array{Buffer{all.data(), all.size() * sizeof own, DataType::kUInt8}});
    Call& call = builder.finish();
    call.signature.root = Signature::kGrow;
    run(std::move(call));
    return all;
  }

  // The root gives all the others the value that it makes, or its error.
  template <typename Value, typename Make>
  Value share(int root, const Make& make) {
    constexpr std::size_t kMostTextBytes = 1500;
    constexpr std::size_t kMostBlamed = 128;
    std::array<std::byte, 2 * kKiB> bytes{};
    if (group_.rank() == root) {
      WireWriter writer;
      const std::optional<Error> error = attempt([&] {
        const Value value = make();
        writer.put(std::uint32_t{0}).put(value);
      });
      if (error) {
        const auto blamed = error->ranks().first(std::min(error->ranks().size(), kMostBlamed));
        writer.put(std::uint32_t{1})
            .put_error({error->code(),
                        shortened(error->what(), kMostTextBytes),
                        {blamed.begin(), blamed.end()}});
      }
      std::ranges::copy(writer.bytes(), bytes.begin());
    }
    const Buffer buffer{bytes.data(), bytes.size(), DataType::kUInt8};
    CallBuilder call(Collective::kBroadcast, group_.rank(), group_.size());
    call.set_root(root);
    if (group_.rank() == root) call.set_input(buffer);
    call.set_output(buffer);
    run(std::move(call.finish()));

    WireReader reader(bytes);
    if (reader.get<std::uint32_t>() == 0) return reader.get<Value>();
    const Error error = reader.get_error(kMostRanks);
    throw refusal(error.code(), error.what(), {error.ranks().begin(), error.ranks().end()});
  }

  // Finds the sponsor, and returns every member's intent.
  std::vector<Intent> compare_intents(Intent own) {
    parent_.check_usable();
    if (id_) {
      own.id_hash = 1U | hash_text({reinterpret_cast<const char*>(&id_->bytes), sizeof id_->bytes});
    }
    own.gpu_index = parent_.gpu_index();
    on_engine([&] { own.highest_rank = parent_.worker()->monitor().highest_rank(); });
    std::vector<Intent> intents = gather(own);

    const auto sponsor = std::ranges::find_if(intents, [](auto& one) { return one.id_hash != 0; });
    sponsor_ = static_cast<int>(sponsor - intents.begin());
    const auto describe = [&](int rank) {
      return intents[rank].is_counting != 0
                 ? concat(group_.describe(rank), " counts the newcomers")
                 : concat(group_.describe(rank), " grows the group by ", intents[rank].count);
    };
    for (int rank = 0; rank < group_.size(); ++rank) {
      const Intent& one = intents[rank];
      if (one.count != intents[0].count || one.is_counting != intents[0].is_counting) {
        throw refusal(ErrorCode::kMismatch, concat(describe(0), ", ", describe(rank)), {0, rank});
      }
      if (one.id_hash != 0 && one.id_hash != sponsor->id_hash) {
        throw refusal(ErrorCode::kMismatch,
                      concat(group_.describe(sponsor_), " and ", group_.describe(rank),
                             " passed different ids; only one member needs it"),
                      {sponsor_, rank});
      }
    }
    if (sponsor == intents.end())
      throw refusal(ErrorCode::kInvalidArgument,
                    "no member passed the id that newcomers join with");
    return intents;
  }

  LobbyRequest request_for(Request kind, milliseconds wait) const {
    return LobbyRequest::make(BootstrapId::read(*id_), trust(), kind, wait);
  }

  LobbyAnswer ask_lobby(const LobbyRequest& request) {
    const BootstrapId bootstrap_id = BootstrapId::read(*id_);
    if (bootstrap_id.derived) open_derived(bootstrap_id, group_.config(), trust());
    server::entrust(bootstrap_id.token, trust());
    try {
      return call_lobby(bootstrap_id, trust(), request, [this] { watch(); });
    } catch (const Error& error) {
      const bool is_silent =
          error.code() == ErrorCode::kPeerLost || error.code() == ErrorCode::kTimeout;
      if (parent_.status().failed() || !is_silent) throw;
      fail(error.code(),
           "the id is used up, or the process that made it cannot be reached: ", error.what());
    }
  }

  void vote(const std::optional<Error>& failure) {
    constexpr int kSuccess = -2;
    int blamed = kSuccess;
    if (failure) blamed = failure->ranks().empty() ? -1 : failure->ranks().front();
    const std::vector<int> votes = gather(blamed);
    const auto first = std::ranges::find_if(votes, [](int one) { return one != kSuccess; });
    if (first == votes.end()) return;
    // A member that is blamed knows best what happened to it.
    const bool knows_better = *first >= 0 && *first < group_.size() && votes[*first] != kSuccess;
    share<int>(knows_better ? *first : static_cast<int>(first - votes.begin()),
               [&]() -> int { throw Error(*failure); });
  }

  // A failed group is still returned, unless a member has missed the vote and kept the old one.
  void confirm(CommImpl& child, milliseconds patience) {
    if (!attempt([&] { barrier_within(child, patience); })) return;
    on_engine([&] { mailbox().ask_all(); });
    std::optional<bool> verdict;
    for (const auto deadline = Clock::now() + patience; !verdict && Clock::now() < deadline;) {
      std::this_thread::sleep_for(milliseconds(2));
      if (config_.interrupt) config_.interrupt();
      on_engine([&] {
        parent_.worker()->poll();
        verdict = mailbox().verdict();
      });
    }
    if (verdict.value_or(true)) return;
    parent_.check_usable();
    throw refusal(ErrorCode::kPeerLost, child.status().failure().what());
  }

  CommImpl& parent_;
  const Membership& group_;
  const char* call_;
  std::optional<UniqueId> id_;
  std::optional<milliseconds> timeout_;
  Config config_ = group_.config();
  bool have_all_come_ = false;
  int sponsor_ = 0;
  LobbyAnswer admission_;  // Dropping it calls the attempt off, so that no newcomer waits in vain.
};

// A newcomer's side.
class Newcomer {
 public:
  Newcomer(const UniqueId& id, const JoinOptions& options)
      : bootstrap_id_(BootstrapId::read(id)), options_(options) {
    try {
      check_options();
      check_settings();
      worker_ = Worker::of_this_thread(bootstrap_id_.for_gloo);
      deadline_ = Clock::now() + wait_of(options.wait, options.config);
    } catch (const Error& error) {
      decline(error);
      throw;
    }
  }

  std::unique_ptr<CommImpl> join() {
    for (int attempt = 1;; ++attempt) {
      const LobbyAnswer answer = await_invitation();
      WireReader reader = answer.read();
      const int rank = static_cast<int>(reader.get_below(kMostRanks));
      invitation_ = Invitation::read(reader);
      try {
        std::unique_ptr<CommImpl> comm =
            form_grown(bootstrap_id_, invitation_, rank, options_.config, worker_, interrupt());
        barrier_within(*comm, comm->members().config().timeout + invitation_.patience);
        return comm;
      } catch (const Error& error) {
        const bool cannot_start =
            error.code() != ErrorCode::kTimeout && std::ranges::count(error.ranks(), rank) != 0;
        if (cannot_start || attempt >= options_.attempts || Clock::now() > deadline_) throw;
        setback_ = concat("; before that, ", error.what());
      }
    }
  }

  const Invitation& invitation() const { return invitation_; }

 private:
  const std::function<void()>& interrupt() const { return options_.config.interrupt; }

  void check_options() const {
    const auto check = [](const char* role, std::optional<int> value, int least, int most) {
      if (!value || (*value >= least && *value <= most)) return;
      fail(ErrorCode::kInvalidArgument, "join: ", role, " must be ", least, " to ", most, ", not ",
           *value);
    };
    check("the grown group's size", options_.size, 2, kMostRanks);
    check("a newcomer's rank", options_.rank, 1, options_.size.value_or(kMostRanks) - 1);
  }

  // Members that are waiting hear of it at once.
  void decline(const Error& error) const {
    release_reserved_descriptors();
    try {
      const transport::Trust trust = trust_to_decline();
      LobbyRequest request =
          LobbyRequest::make(bootstrap_id_, trust, Request::kJoin, kCallTime, error.what());
      request.rank = std::clamp(options_.rank.value_or(0), 0, kMostRanks - 1);
      call_lobby(bootstrap_id_, trust, request, interrupt());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error says more.
    }
  }

  LobbyAnswer await_invitation() const {
    const auto while_waiting = [this] {
      if (interrupt()) interrupt()();
      if (options_.while_waiting) options_.while_waiting();
    };
    for (;; while_waiting()) {
      LobbyRequest request =
          LobbyRequest::make(bootstrap_id_, worker_->trust(), Request::kJoin,
                             std::chrono::ceil<milliseconds>(deadline_ - Clock::now()));
      request.rank = options_.rank.value_or(0);
      request.size = options_.size.value_or(0);
      try {
        LobbyAnswer answer = call_lobby(bootstrap_id_, worker_->trust(), request, while_waiting);
        answer.read();
        return answer;
      } catch (const Error& error) {
        // Such an id is opened anew for the group's next growth.
        if (bootstrap_id_.reusable && error.code() == ErrorCode::kPeerLost &&
            Clock::now() < deadline_) {
          continue;
        }
        fail(error.code(), "join: ", error.what(), setback_);
      }
    }
  }

  BootstrapId bootstrap_id_;
  const JoinOptions& options_;
  std::shared_ptr<Worker> worker_;
  Clock::time_point deadline_;
  Invitation invitation_;
  std::string setback_;
};

}  // namespace
}  // namespace runtime

int Communicator::count_newcomers(const std::optional<UniqueId>& id,
                                  std::optional<std::chrono::milliseconds> timeout) {
  return runtime::Growth(*comm_, "count_newcomers", id, timeout).count_newcomers();
}

Communicator Communicator::grow(int count, const std::optional<UniqueId>& id,
                                const GrowOptions& options) {
  runtime::Growth growth(*comm_, "grow", id, options.timeout);
  const runtime::Invitation invitation = growth.invite(count, options);
  return {growth.form(invitation), runtime::member_ranks(invitation)};
}

Communicator Communicator::join(const UniqueId& id, const JoinOptions& options) {
  runtime::Newcomer newcomer(id, options);
  std::unique_ptr<runtime::CommImpl> comm = newcomer.join();
  return {std::move(comm), runtime::member_ranks(newcomer.invitation())};
}

}  // namespace accl
