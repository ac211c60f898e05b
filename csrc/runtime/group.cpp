#include "runtime/group.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/spin.h"
#include "runtime/endpoint.h"
#include "runtime/monitor/journal.h"
#include "runtime/shrink/postbox.h"

namespace accl::runtime {
namespace {

// How long closing waits to learn whether the other ranks rejected a call too.
constexpr auto kRejectionPatience = std::chrono::milliseconds(2500);
// How long pending calls may stand still while a rank closes after an error of its own.
constexpr auto kFailureGrace = std::chrono::milliseconds(1000);
// How long closing waits for its last words to leave.
constexpr auto kFlushPatience = std::chrono::milliseconds(3000);
// How long forming may go on after another rank has reported a failure.
constexpr auto kFormingPatience = std::chrono::milliseconds(1000);

std::atomic<bool> is_exiting;

bool is_rejected(const Operation& operation) {
  return operation.call() != nullptr && operation.call()->signature.rejected != 0;
}

}  // namespace

Group::Group(const std::shared_ptr<Endpoint>& endpoint, std::uint64_t id, Config config)
    : endpoint_(*endpoint),
      weak_endpoint_(endpoint),
      id_(id),
      config_(std::move(config)),
      postbox_(std::make_shared<Postbox>(*this)),
      journal_(std::make_unique<Journal>(*this)) {}

Group::~Group() = default;

bool Group::wait(const std::atomic<bool>& done, std::optional<std::chrono::milliseconds> limit) {
  const std::shared_ptr<Endpoint> endpoint = weak_endpoint_.lock();
  if (!endpoint) return done;
  endpoint->check_process();
  Clock::time_point deadline = Clock::time_point::max();
  if (limit) deadline = Clock::now() + std::min(*limit, kNoTimeout);
  Clock::duration turn = limit ? std::min(*limit, Engine::kTick) : Engine::kTick;
  while (!endpoint->engine().wait(done, turn)) {
    try {
      if (config_.interrupt) config_.interrupt();
    } catch (...) {
      abort("interrupted", false);
      throw;
    }
    turn = std::min<Clock::duration>(Engine::kTick, deadline - Clock::now());
    if (turn <= Clock::duration::zero()) return done;
  }
  return true;
}

// Returns only once the driver has let go of every buffer.
void Group::abort(const std::string& reason, bool releases_streams) {
  endpoint_.run([&] {
    abort_now(reason);
    if (releases_streams) give_up();
  });
}

void Group::abort_now(const std::string& reason) {
  const std::string who = cards_.empty() ? "this rank" : describe(rank_);
  std::string text = concat("group \"", config_.name, "\" was aborted by ", who,
                            reason.empty() ? "" : ": ", reason);
  // A reason often quotes the start of the error that led to it.
  constexpr std::size_t kQuoted = 32;
  const Finding trouble = health_.blame().trouble_of(rank_);
  if (reason.find(trouble.text.substr(0, kQuoted)) == std::string::npos) {
    text += ", after this error: " + trouble.text;
  }
  const Error error(ErrorCode::kAborted, text,
                    trouble.ranks.empty() ? std::vector{rank_} : trouble.ranks);
  if (!failed_) health_.blame().trace_to(trouble.origins);
  fail(error, true);
  error_seen_ = true;
  postbox_->abort(error);
}

void Group::fail_if_bereft() {
  if (failed_ || !collectives_.empty() || endpoint_.device_queue().is_unfinished(*this)) return;
  guarded([&] {
    if (const std::optional<Finding>& death = health_.blame().death()) {
      health_.blame().fail_with(*death, ErrorCode::kPeerLost,
                                concat("group \"", config_.name, "\": ", death->text));
    }
  });
}

void Group::end_process(std::string_view why) const {
  const std::string text =
      concat("ACCL: ", journal_->error(), "\nACCL: ending the process, because ", why, "\n");
  (void)std::fputs(printable(text).c_str(), stderr);
  // Not exit(): its handlers would wait for the very stream that is blocked.
  std::_Exit(EXIT_FAILURE);
}

void Group::give_up() {
  given_up_ = true;
  endpoint_.device_queue().fail(*this);
}

std::string Group::place(std::string_view what) const {
  return concat(what, " in group \"", config_.name, "\"");
}

std::optional<int> Group::rank_of(transport::PeerId peer) const {
  const auto found = ranks_.find(peer);
  return found == ranks_.end() ? std::nullopt : std::optional(found->second);
}

const transport::Arena& Group::arena(int rank) const {
  return rank == rank_ ? endpoint_.shm().arena() : neighbour(rank)->arena;
}

bool Group::neighbour_failed() const {
  // Orders our reads of their slots before these.
  std::atomic_thread_fence(std::memory_order_acquire);
  return std::ranges::any_of(local_ranks_, [&](int rank) { return has_failed(rank); });
}

bool Group::neighbours_have_stopped() const {
  return std::ranges::all_of(local_ranks_, [&](int rank) {
    return rank == rank_ || board_->stopped(topology_->local_index(rank)) || has_departed(rank) ||
           neighbour(rank)->gone;
  });
}

void Group::ring_neighbours() const {
  transport::Bell::fence();
  for (const auto& neighbour : neighbours_) {
    if (neighbour) neighbour->bell.ring();
  }
}

transport::Messenger& Group::messenger() const { return endpoint_.messenger(); }

transport::Request Group::request(int peer, transport::Channel channel, std::uint64_t tag) const {
  return {.peer = peer == kAnySource ? transport::kAnyPeer : cards_[peer].endpoint,
          .group = id_,
          .channel = channel,
          .tag = tag,
          .takes_any_label = channel == transport::Channel::kPlan};
}

void Group::send_note(int peer, const WireWriter& note) const {
  messenger().send_control(cards_[peer].endpoint, id_, note.bytes());
}

void Group::submit(std::unique_ptr<Operation> operation) {
  if (failed_) {
    if (!operation->is_only_listening()) note_lost_call(Lane::kHost);
    operation->completion->finish(*this, error_);
  } else if (operation->call() == nullptr) {
    transfers_.add(std::move(operation));
  } else {
    if (is_rejected(*operation)) ++rejections_;
    collectives_.push_back(std::move(operation));
  }
}

Operation* Group::running(Lane lane) const {
  if (lane == Lane::kDevice) return on_device_.get();
  return collectives_.empty() ? nullptr : collectives_.front().get();
}

void Group::for_each_running(const std::function<void(Operation&)>& visit) {
  for (const Lane lane : {Lane::kHost, Lane::kDevice}) {
    if (Operation* operation = running(lane)) visit(*operation);
  }
  transfers_.for_each(visit);
}

void Group::for_each_queued(const std::function<bool(Operation&)>& visit) {
  for (std::size_t place = 1; place < collectives_.size(); ++place) {
    if (!visit(*collectives_[place])) break;
  }
  endpoint_.device_queue().for_each_queued(*this, visit);
}

bool Group::expects_calls(Lane lane) const {
  return lane == Lane::kHost ? !collectives_.empty() : endpoint_.device_queue().may_start(*this);
}

template <typename Action>
void Group::guarded(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    fail(error);
  } catch (const std::exception& error) {
    fail(Error(ErrorCode::kSystem,
               concat(place("a call"), " failed on rank ", rank_, ": ", error.what()), {rank_}));
  }
}

bool Group::step(Operation& operation) {
  const bool moved = journal_->advance(operation);
  operation.moved |= moved;
  if (operation.finished && operation.completion) operation.completion->finish(*this);
  return moved;
}

bool Group::try_to_finish(Operation& operation) {
  constexpr int kPasses = 64;
  if (failed_ || !collectives_.empty()) return false;
  journal_->begin(operation);
  guarded([&] {
    for (int pass = 0; pass < kPasses && !operation.finished; ++pass) {
      if (!operation.advance()) cpu_relax();
    }
  });
  if (operation.finished) journal_->end(operation);
  return operation.finished;
}

bool Group::advance_calls() {
  bool moved = false;
  while (!collectives_.empty()) {
    moved |= step(*collectives_.front());
    if (!collectives_.front()->finished) break;
    if (is_rejected(*collectives_.front())) ++settled_rejections_;
    collectives_.pop_front();
  }
  if (transfers_.is_ready()) {
    moved |= transfers_.advance([this](Operation& transfer) { return step(transfer); });
  }
  if (on_device_) {
    moved |= step(*on_device_);
    if (on_device_->finished) on_device_.reset();
  }
  return moved;
}

bool Group::advance() {
  bool moved = false;
  if (!failed_) {
    guarded([&] {
      if (formed_) moved = advance_forming();
      if (!formed_) moved |= advance_calls();
      // A quicker rank's first call may fail while this one forms, which is no fault of start-up.
      if (reported_ && (!formed_ || Clock::now() - forming_since_ > kFormingPatience))
        throw *reported_;
    });
    moved |= failed_;
  }
  return drains_.empty() ? moved : advance_drains() || moved;
}

void Group::tick(Clock::time_point now) {
  postbox_->tick(now);
  if (!failed_ && !formed_ && topology_) guarded([&] { health_.tick(now); });
}

bool Group::busy() const {
  return formed_ || !collectives_.empty() || !transfers_.empty() || !drains_.empty();
}

void Group::drain(std::shared_ptr<Completion> drained, std::optional<CloseOptions> closing) {
  if (closing && closing->occasion == CloseOptions::Occasion::kExit) is_exiting = true;
  // The program has a worse error to report.
  if (closing && !closing->failure.empty()) error_seen_ = true;
  drains_.push_back({std::move(drained), std::move(closing), Clock::now()});
}

bool Group::is_closing() const {
  return is_exiting ||
         std::ranges::any_of(drains_, [](const Drain& drain) { return drain.closing.has_value(); });
}

// A drain waits for all transfers, but the oldest stands for them.
bool Group::is_awaited(const Operation& operation) const {
  return operation.sequence == 0 || operation.completion->is_awaited() ||
         (!drains_.empty() && &operation == transfers_.oldest(drains_.front().closing.has_value()));
}

bool Group::has_pending_calls(bool closing) const {
  return !failed_ && (!collectives_.empty() || transfers_.oldest(closing) != nullptr ||
                      endpoint_.device_queue().is_unfinished(*this));
}

std::exception_ptr Group::unseen_error(CloseOptions::Occasion occasion) const {
  const auto [on_host, on_device] = has_lost_call_;
  if (error_seen_ || !(on_host || on_device)) return nullptr;
  if (on_device && occasion != CloseOptions::Occasion::kCall) {
    end_process(
        "a failed CUDA call leaves garbage in its output, and the program has not seen "
        "its error.");
  }
  return error_;
}

// A rank that lets the time run out is not waited for again.
bool Group::has_said_goodbye(Clock::duration waited) const {
  transport::Messenger& links = messenger();
  const bool is_late = waited >= kFlushPatience;
  // After the last group the sockets close, and the kernel may not resend what was dropped.
  if (links.open_groups() == 0) {
    if (is_late) links.abandon_undelivered();
    return is_late || links.delivered();
  }
  return std::ranges::all_of(cards_, [&](const Card& card) {
    if (is_late && !links.flushed(card.endpoint)) links.abandon(card.endpoint);
    return links.flushed(card.endpoint);
  });
}

bool Group::advance_drains() {
  Drain& drain = drains_.front();
  const Clock::duration waited = Clock::now() - drain.started;
  const Operation* front = running(Lane::kHost);
  if (drain.closing && front != nullptr && is_rejected(*front) && waited > kRejectionPatience) {
    fail(Error(ErrorCode::kMismatch,
               concat(describe(*front), ": ", describe(rank_), " made a bad call (",
                      front->call()->rejection, ")"),
               {rank_}),
         true);
  }
  if (has_pending_calls(drain.closing.has_value())) {
    if (!drain.closing || drain.closing->failure.empty() ||
        std::min(waited, health_.idle_time()) < kFailureGrace) {
      return false;
    }
    share_trouble({ErrorCode::kAborted, drain.closing->failure, {rank_}});
    abort_now(drain.closing->failure);
  }
  if (drain.closing && !closed_) {
    drain.error = unseen_error(drain.closing->occasion);
    leave();
    drain.started = Clock::now();
    return true;
  }
  if (drain.closing && !cards_.empty() && !has_said_goodbye(waited)) return false;
  drain.completion->finish(*this, drain.closing ? drain.error : error());
  drains_.pop_front();
  return true;
}

void Group::end_calls(const std::exception_ptr& error) {
  error_ = error;
  failed_ = true;
  messenger().drop(id_);
  if (board_) board_->stopped(local_index()) = true;
  const auto end = [&](const Operation& operation) {
    if (!operation.is_only_listening() && !is_rejected(operation)) note_lost_call(Lane::kHost);
    operation.completion->finish(*this, error);
  };
  for (const auto& collective : std::exchange(collectives_, {})) end(*collective);
  transfers_.for_each(end);
  transfers_.clear();
  on_device_.reset();
  endpoint_.device_queue().fail(*this);
  if (formed_) std::exchange(formed_, nullptr)->finish(*this, error);
}

void Group::leave() {
  closed_ = true;
  journal_->close();
  if (!failed_) {
    end_calls(std::make_exception_ptr(
        Error(ErrorCode::kAborted, concat("group \"", config_.name, "\" is closed"))));
  }
  give_up();
  std::vector<transport::PeerId> members;
  for (const Card& card : cards_) members.push_back(card.endpoint);
  messenger().close(id_, members);
  endpoint_.shm().take(id_);
}

void Group::share_trouble(const Error& error) {
  for (const auto& other : endpoint_.groups()) {
    if (other.get() == this || other->failed_ || !other->topology_) continue;
    other->health_.blame().share_trouble(*this, error);
  }
}

void Group::fail(const Error& error, bool by_own_wish) {
  // Sending the news runs the transports, whose own trouble may lead back here.
  if (failed_ || std::exchange(is_failing_, true)) return;
  if (by_own_wish) error_seen_ = true;
  if (board_) board_->failed(local_index()) = true;
  health_.announce(error);
  if (!by_own_wish) share_trouble(error);
  journal_->fail(error);
  if (!by_own_wish && !formed_ && config_.on_failure) {
    // The callback may end the process, so the news goes out first.
    endpoint_.flush_briefly();
    const bool on_stream = endpoint_.device_queue().holds(*this);
    config_.on_failure(error, on_stream);
    if (!on_stream) unheard_on_stream_ = error;
  }
  end_calls(std::make_exception_ptr(error));
}

void Group::report_late_cuda_call() {
  if (const auto error = std::exchange(unheard_on_stream_, {})) config_.on_failure(*error, true);
}

void Group::on_control(transport::PeerId peer, std::span<const std::byte> note) {
  if (!topology_) {
    early_news_.emplace_back(
        [this, peer, copy = std::vector(note.begin(), note.end())] { on_control(peer, copy); });
    return;
  }
  const std::optional<int> from = rank_of(peer);
  if (!from) return;
  health_.on_heard(*from);
  try {
    if (Postbox::takes(note)) {
      postbox_->on_note(*from, note);
    } else if (RollCall::owns(note)) {
      journal_->roll_call().on_note(*from, note);
    } else if (failed_) {
      health_.repeat_failure(*from, note);
    } else if (!reported_) {
      health_.on_note(*from, note);
    }
  } catch (const Error& error) {
    if (!reported_) reported_ = error;
  }
}

Error Group::own_failure(std::string_view what, const Error& cause) const {
  return {cause.code(),
          concat(place(what), " failed on ", describe(rank_), ": ", cause.what()),
          {rank_}};
}

bool Group::may_have_closed(int rank) const {
  return has_departed(rank) && !departures_.at(rank).loss.empty() && !is_local(rank) &&
         !messenger().has_heard(id_, cards_[rank].endpoint);
}

void Group::on_departure(transport::PeerId peer, const std::string& loss) {
  if (!topology_) {
    early_news_.emplace_back([this, peer, loss] { on_departure(peer, loss); });
  } else if (const std::optional<int> rank = rank_of(peer)) {
    const bool is_news = departures_.try_emplace(*rank, Departure{Clock::now(), loss}).second;
    if (is_news && !loss.empty() && !failed_) health_.blame().share_loss(*rank);
  }
}

}  // namespace accl::runtime
