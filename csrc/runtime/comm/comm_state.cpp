#include "runtime/comm/comm_state.h"

#include <algorithm>
#include <utility>

#include "base/spin.h"
#include "runtime/bootstrap/held_secret.h"
#include "runtime/bootstrap/nat.h"
#include "runtime/diagnose/monitor.h"

namespace accl::runtime {
namespace {

// How long closing waits to learn whether the other ranks rejected a call too.
constexpr auto kRejectionTimeout = std::chrono::milliseconds(2500);
// How long pending calls may stand still while a rank closes after an error of its own.
constexpr auto kFailureGrace = std::chrono::milliseconds(1000);
// How long closing waits for its last notes to leave.
constexpr auto kFlushTimeout = std::chrono::milliseconds(3000);
// How long forming may go on after another rank has reported a failure.
constexpr auto kFormingTimeout = std::chrono::milliseconds(1000);

}  // namespace

CommState::CommState(std::uint64_t id, Config config, const Services& services)
    : shm_(services.shm),
      channels_(services.channels),
      monitor_(services.monitor),
      flush_(services.flush),
      members_(id, std::move(config)),
      status_(*this, members_, services.engine),
      segment_(members_, services.shm.arena()),
      control_(members_, services.messenger),
      calls_(status_, services.channels),
      context_{members_, segment_,      control_,         calls_,      status_,
               waits_,   services.pool, services.network, services.shm},
      recorder_(context_, monitor_),
      watchdog_(context_, control_, monitor_, recorder_) {}

void CommState::open() {
  control_.messenger().open(members_.id(), *this);
  monitor_.add(watchdog_);
}

void CommState::form(int rank, std::vector<PeerInfo> infos, Clock::duration timeout,
                     std::shared_ptr<Completion> formed) {
  if (status_.failed()) {
    formed->finish(status_, status_.error());
    return;
  }
  members_.assign(rank, std::move(infos));
  held_secret_ = hold_secret(context_.network.trust());
  cross_nat(members_, context_.network.spares());
  setup_.emplace(segment_, control_, shm_, context_.network, timeout);
  formed_ = std::move(formed);
  recorder_.open();
  for (const std::function<void()>& news : std::exchange(early_news_, {})) news();
}

template <typename Action>
void CommState::guarded(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    fail(error, false);
  } catch (const std::exception& error) {
    const int rank = members_.rank();
    fail({ErrorCode::kSystem,
          concat(members_.place("a call"), " failed on ", members_.name(rank), ": ", error.what()),
          {rank}},
         false);
  }
}

bool CommState::step(Operation& operation) {
  const bool moved = recorder_.advance(operation);
  operation.moved |= moved;
  if (operation.dispute != Operation::Dispute::kNone &&
      !std::exchange(operation.has_raised_dispute, true)) {
    watchdog_.dispute(operation);
  }
  if (operation.finished && operation.completion) operation.completion->finish(status_);
  return moved;
}

bool CommState::try_to_finish(Operation& operation) {
  constexpr int kPasses = 64;
  if (status_.failed() || calls_.running(MemoryType::kHost) != nullptr) return false;
  recorder_.begin(operation);
  guarded([&] {
    for (int pass = 0; pass < kPasses && !operation.finished; ++pass) {
      if (!operation.advance()) cpu_relax();
    }
  });
  if (operation.finished) recorder_.end(operation);
  return operation.finished;
}

bool CommState::advance() {
  bool moved = false;
  if (!status_.failed()) {
    guarded([&] {
      if (setup_ && setup_->advance(reported_)) {
        setup_.reset();
        moved = status_.has_formed = true;
        std::exchange(formed_, nullptr)->finish(status_);
      }
      if (!setup_)
        moved |= calls_.advance([this](Operation& operation) { return step(operation); });
      // A quicker rank's first call may fail while this one forms, which is no fault of start-up.
      if (reported_ && (!setup_ || setup_->age() > kFormingTimeout)) throw *reported_;
    });
    moved |= status_.failed();
  }
  Drain* drain = calls_.first_drain();
  return (drain != nullptr && advance_drain(*drain)) || moved;
}

void CommState::tick(Clock::time_point now) {
  control_.tick(now);
  mailbox_.tick(now);
  if (status_.has_formed && !status_.failed()) guarded([&] { watchdog_.tick(now); });
}

// A rank that is closing does not wait for ever for calls that its peers may never match.
void CommState::give_up_waiting(const Drain& drain) {
  const int rank = members_.rank();
  const Clock::duration waited = Clock::now() - drain.started;
  const Operation* front = calls_.running(MemoryType::kHost);
  const std::string& failure = drain.closing->failure;
  if (front != nullptr && is_rejected(*front) && waited > kRejectionTimeout) {
    fail({ErrorCode::kMismatch,
          concat(members_.place(front->describe()), ": ", members_.describe(rank),
                 " made a bad call (", front->call()->rejection, ")"),
          {rank}},
         true);
  } else if (!failure.empty() && std::min(waited, watchdog_.query().idle_time()) > kFailureGrace) {
    // If an error in another group led to this, the other groups know of it, and of who caused it.
    if (watchdog_.blame().own_trouble(failure).text.empty())
      watchdog_.share_trouble({ErrorCode::kAborted, failure, {rank}});
    abort_now(failure);
  }
}

// A rank that lets the time run out is not waited for again.
bool CommState::has_said_goodbye(Clock::duration waited) const {
  transport::Messenger& links = control_.messenger();
  const bool is_late = waited >= kFlushTimeout;
  // After the last group the sockets close, and the kernel may not resend what was dropped.
  if (links.open_groups() == 0) {
    if (is_late) links.abandon_undelivered();
    return is_late || links.delivered();
  }
  for (int rank = 0; rank < members_.size(); ++rank) {
    const transport::PeerId peer = members_.info(rank).worker;
    if (is_late && !links.flushed(peer)) links.abandon(peer);
    if (!links.flushed(peer)) return false;
  }
  return true;
}

bool CommState::advance_drain(Drain& drain) {
  if (drain.closing && calls_.holds_up(drain)) give_up_waiting(drain);
  if (calls_.holds_up(drain)) return false;
  if (drain.closing && !status_.is_closed) {
    // With a failure of its own, the program has a worse error to report.
    if (drain.closing->failure.empty()) drain.error = status_.unseen_error(drain.closing->occasion);
    leave(drain.closing->failure);
    drain.started = Clock::now();
    return true;
  }
  if (drain.closing && members_.is_assigned() && !has_said_goodbye(Clock::now() - drain.started))
    return false;
  drain.completion->finish(status_, drain.closing ? drain.error : status_.error());
  calls_.pop_drain();
  return true;
}

void CommState::leave(const std::string& failure) {
  status_.is_closed = true;
  held_secret_.reset();
  recorder_.close(failure);
  monitor_.remove(watchdog_);
  if (!status_.failed()) {
    end_calls({ErrorCode::kAborted, concat("group \"", members_.config().name, "\" is closed")});
  }
  give_up();
  std::vector<transport::PeerId> workers(members_.size());
  for (int rank = 0; rank < members_.size(); ++rank) workers[rank] = members_.info(rank).worker;
  control_.messenger().close(members_.id(), workers);
  shm_.take(members_.id());
}

void CommState::end_calls(const Error& error) {
  status_.set_error(error);
  control_.messenger().drop(members_.id());
  segment_.mark_stopped();
  calls_.fail_all();
  channels_.fail(calls_);
  setup_.reset();
  if (formed_) std::exchange(formed_, nullptr)->finish(status_, status_.error());
}

void CommState::fail(const Error& cause, bool by_own_wish) {
  // Sending the news runs the transports, whose own trouble may lead back here.
  if (status_.failed() || std::exchange(is_failing_, true)) return;
  const Error error = cause.with_global_ranks(members_.global_ranks());
  if (by_own_wish) status_.mark_seen();
  segment_.mark_failed();
  watchdog_.announce(error);
  if (!by_own_wish) watchdog_.share_trouble(error);
  recorder_.fail(error);
  if (!by_own_wish && !formed_ && members_.config().on_failure) {
    flush_();  // The callback may end the process, so the news goes out first.
    status_.report(error, channels_.holds(calls_));
  }
  end_calls(error);
}

// Returns only once the engine has let go of every buffer.
void CommState::abort(const std::string& reason, bool releases_streams) {
  status_.engine().run([&] {
    abort_now(reason);
    if (releases_streams) give_up();
  });
}

void CommState::abort_now(const std::string& reason) {
  const int rank = members_.rank();
  std::string text = concat("group \"", members_.config().name, "\" was aborted by ",
                            members_.is_assigned() ? members_.describe(rank) : "this rank",
                            reason.empty() ? "" : ": ", reason);
  const Finding trouble = watchdog_.blame().own_trouble(reason);
  if (!quotes(reason, trouble)) text += ", after this error: " + trouble.text;
  const Error error(ErrorCode::kAborted, text,
                    trouble.ranks.empty() ? std::vector{rank} : trouble.ranks);
  if (!status_.failed()) status_.trace_to(trouble.origins);
  fail(error, true);
  status_.mark_seen();
  mailbox_.abort(error);
}

void CommState::give_up() {
  status_.is_given_up = true;
  channels_.fail(calls_);
}

void CommState::fail_if_bereft() {
  const std::optional<Finding>& death = watchdog_.blame().death();
  if (!death || status_.failed() || calls_.has_ordered_calls()) return;
  status_.trace_to(death->origins);
  fail({ErrorCode::kPeerLost, concat("group \"", members_.config().name, "\": ", death->text),
        death->ranks},
       false);
}

void CommState::on_control(transport::PeerId peer, std::span<const std::byte> note) {
  if (!members_.is_assigned()) {
    early_news_.emplace_back(
        [this, peer, copy = std::vector(note.begin(), note.end())] { on_control(peer, copy); });
    return;
  }
  const std::optional<int> from = members_.rank_of(peer);
  if (!from) return;
  control_.on_heard(*from);
  try {
    WireReader reader(note);
    const Note kind = read_kind(reader);
    if (kind == Note::kShrinkPiece || kind == Note::kShrinkLastPiece) {
      mailbox_.on_piece(*from, note.subspan(sizeof(std::uint32_t)), kind == Note::kShrinkLastPiece);
    } else if (kind == Note::kGrow) {
      grow_mailbox_.on_note(*from, reader);
    } else if (status_.failed()) {
      if (kind != Note::kFailure) watchdog_.repeat_failure(*from);
    } else if (!reported_) {
      watchdog_.on_note(kind, *from, reader);
    }
  } catch (const Error& error) {
    if (!reported_) reported_ = error;
  }
}

void CommState::on_departure(transport::PeerId peer, const std::string& loss) {
  if (!members_.is_assigned()) {
    early_news_.emplace_back([this, peer, loss] { on_departure(peer, loss); });
  } else if (const std::optional<int> rank = members_.rank_of(peer)) {
    if (members_.note_departure(*rank, loss) && !loss.empty() && !status_.failed()) {
      watchdog_.blame().share_loss(*rank);
      monitor_.on_loss();
    }
  }
}

}  // namespace accl::runtime
