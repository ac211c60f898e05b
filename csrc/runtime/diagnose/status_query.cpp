#include "runtime/diagnose/status_query.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>

#include "runtime/core/call_sites.h"
#include "runtime/diagnose/monitor.h"
#include "runtime/diagnose/watchdog.h"

namespace accl::runtime {
namespace {

constexpr auto kRoundTime = std::chrono::milliseconds(700);
// An asker may have to sit out one status query before its own.
constexpr auto kAnswerTime = (2 * kRoundTime) + std::chrono::milliseconds(400);
// How long a mismatch waits for the remaining ranks' calls, which show who is the odd one out.
constexpr auto kMajorityTime = std::chrono::milliseconds(400);
// In a larger group, a receive from any rank connects to them all only once its time is up.
constexpr int kMostIdleProbes = 64;
// What each rank adds to a status query's work, generously.
constexpr auto kTimePerRank = std::chrono::microseconds(200);

// `idle_time` is how long before `time` any rank last moved the group's data.
void record_finding(Operation& operation, Finding finding, Clock::time_point time,
                    Clock::duration idle_time) {
  if (!operation.stall || time <= std::max(operation.still_since, operation.stall->found_at))
    return;
  if (finding.kind != Finding::Kind::kSilent && idle_time < time - operation.still_since) {
    operation.restart_clock(time - idle_time);
    return;
  }
  Stall& stall = *operation.stall;
  stall.found_at = time;
  if (finding.kind != Finding::Kind::kSilent) stall.heard_at = time;
  stall.finding = std::move(finding);
}

// The call that has run for longest, if there is one.
const RecordedCall* oldest_of(const std::vector<RecordedCall>& calls, bool transfers_only) {
  const RecordedCall* oldest = nullptr;
  for (const RecordedCall& call : calls) {
    if (call.state != CallState::kRunning || (transfers_only && !call.is_transfer())) continue;
    if (oldest == nullptr || call.began < oldest->began) oldest = &call;
  }
  return oldest;
}

// Whether all ranks have begun the same calls.
bool are_level(const Statuses& statuses) {
  const auto numbers = [](const auto& entry) {
    return std::pair(in(entry.second, MemoryType::kHost).number,
                     in(entry.second, MemoryType::kDevice).number);
  };
  return std::ranges::adjacent_find(statuses, std::not_equal_to(), numbers) == statuses.end();
}

// Any rank could be the sender, so the suspects are those with something amiss.
Finding find_any_sender(const Membership& members, const ControlPlane& control,
                        const Statuses& statuses, const std::set<int>& asked) {
  std::vector<int> suspects;
  std::vector<int> gone;
  for (const int rank : asked) {
    if (control.may_have_closed(rank)) gone.push_back(rank);
    if (rank == members.rank() || members.has_departed(rank)) continue;
    const auto answer = statuses.find(rank);
    if (answer == statuses.end() || !answer->second.hindrance.cause.empty())
      suspects.push_back(rank);
  }
  if (!suspects.empty()) return find_unmatched(members, statuses, suspects);
  std::string text = "no rank has made a matching call";
  if (!gone.empty()) text += concat(", and ", name_ranks(members, gone), " cannot be reached");
  return {std::move(text)};
}

}  // namespace

// A whole host may be down, and after two such the likeliest to be cut off is this one.
int StatusQuery::choose_coordinator() const {
  const plan::Topology& topology = members_.topology();
  for (int rank = 0; rank < members_.size() && mute_.size() <= 2; ++rank) {
    if (members_.has_departed(rank) || mute_.contains(rank)) continue;
    const auto is_beside = [&](int other) {
      return topology.host_of(other) == topology.host_of(rank);
    };
    if (members_.is_local(rank) || (mute_.size() < 2 && std::ranges::none_of(mute_, is_beside))) {
      return rank;
    }
  }
  return members_.rank();
}

void StatusQuery::ask(Clock::time_point now, bool for_stall) {
  if (!asked_) {
    asked_ = now;
    coordinator_ = choose_coordinator();
  }
  control_.send_note(coordinator_, start_note(Note::kAsk)
                                       .put(now.time_since_epoch().count())
                                       .put(static_cast<std::uint8_t>(for_stall))
                                       .put(static_cast<std::uint8_t>(wants_verdict_)));
}

// A coordinator that lets the time run out is not asked again.
bool StatusQuery::is_answer_due(Clock::time_point now) {
  if (asked_ && !members_.has_departed(coordinator_)) {
    if (now - *asked_ < kAnswerTime + (10 * kTimePerRank * members_.size())) return true;
    if (coordinator_ != members_.rank()) mute_.insert(coordinator_);
  }
  asked_.reset();
  return false;
}

void StatusQuery::ask_for_dump() {
  if (awaits_verdict()) return;
  verdict_.clear();
  if (status_.failed()) return;
  wants_verdict_ = status_.has_formed;
  if (wants_verdict_) {
    ask(Clock::now(), false);
  } else {
    verdict_ = "it is starting: some of its ranks have yet to join";
  }
}

Clock::duration StatusQuery::idle_time() const {
  return data_moved_at_ ? Clock::now() - *data_moved_at_ : Clock::duration(kNoTimeout);
}

void StatusQuery::inquire(const Operation& operation, Clock::time_point now) {
  if (operation.call() == nullptr) {
    if (of_peers_.number != 0) return;
    const std::vector<int> awaited = awaited_by(operation);
    next_peers_.insert(awaited.begin(), awaited.end());
    if (!awaited.empty()) return;
    // A receive that names no peer. With this rank in it, the status query is never empty.
    const bool asks_all =
        members_.size() <= kMostIdleProbes || now - operation.still_since >= operation.timeout;
    for (int rank = 0; rank < members_.size(); ++rank) {
      if (asks_all || rank == members_.rank()) next_peers_.insert(rank);
    }
    return;
  }
  if (!is_answer_due(now)) ask(now);
}

void StatusQuery::add_asker(int rank, const Ask& ask) {
  Ask& next = next_askers_[rank];
  next = {std::max(next.time, ask.time), next.for_stall || ask.for_stall,
          next.for_dump || ask.for_dump};
}

void StatusQuery::start_over() {
  asked_.reset();
  of_group_.number = of_peers_.number = 0;
  for (const auto& [rank, ask] : std::exchange(askers_, {})) add_asker(rank, ask);
}

void StatusQuery::open(Round& round, std::set<int> ranks, bool for_dump) {
  round = {.number = ++rounds_,
           .started = Clock::now(),
           .ranks = std::move(ranks),
           .for_dump = for_dump};
  for (const int rank : round.ranks) {
    if (members_.has_departed(rank)) continue;
    control_.send_note(
        rank, start_note(Note::kProbe).put(round.number).put(static_cast<std::uint8_t>(for_dump)));
  }
}

bool StatusQuery::is_complete(const Round& round) const {
  return round.statuses.size() + members_.departures().size() >= round.ranks.size() &&
         std::ranges::all_of(round.ranks, [&](int rank) {
           return round.statuses.contains(rank) || members_.has_departed(rank);
         });
}

void StatusQuery::open_for_askers() {
  if (of_group_.number != 0 || next_askers_.empty()) return;
  if (Clock::now() - of_group_.started < kTimePerRank * members_.size()) return;
  askers_ = std::exchange(next_askers_, {});
  std::set<int> all;
  for (int rank = 0; rank < members_.size(); ++rank) all.insert(all.end(), rank);
  open(of_group_, std::move(all), std::ranges::any_of(std::views::values(askers_), &Ask::for_dump));
}

void StatusQuery::send_verdicts() {
  constexpr std::size_t kMostBytes = 16 * kKiB;
  const std::string verdict = describe_statuses(members_, of_group_.statuses).substr(0, kMostBytes);
  for (auto& [asker, ask] : askers_) {
    if (std::exchange(ask.for_dump, false))
      control_.send_note(asker, start_note(Note::kVerdict).put_text(verdict));
  }
}

void StatusQuery::answer_askers() {
  of_group_.number = 0;
  if (of_group_.for_dump) send_verdicts();
  std::erase_if(askers_, [](const auto& entry) { return !entry.second.for_stall; });
  if (askers_.empty()) return;

  const Statuses& statuses = of_group_.statuses;
  if (const std::optional<Finding> mismatch = find_mismatch(members_, statuses)) {
    if (!mismatch_since_) mismatch_since_ = Clock::now();
    if (are_level(statuses) || Clock::now() - *mismatch_since_ > kMajorityTime) {
      fail_for(mismatch->ranks, ErrorCode::kMismatch, mismatch->text);
    }
    for (const auto& [rank, ask] : std::exchange(askers_, {})) add_asker(rank, ask);
    return;
  }
  // No rank ends a call that another has yet to make, so one that has gone will be missed.
  const std::optional<Finding> gone = blame_.find_first_gone(of_group_.started - Blame::kDelay);
  if (const std::optional<MissedCall> missed = find_call_not_made(members_, statuses)) {
    const auto closing =
        std::ranges::find_if(missed->ranks, [&](int rank) { return statuses.at(rank).is_closing; });
    if (gone || closing != missed->ranks.end()) {
      const Finding fall = gone ? *gone : blame_.describe_fall(*closing);
      blame_.fail_with(fall, ErrorCode::kPeerLost, concat(missed->call, ": ", fall.text));
    }
  }
  WireWriter findings;
  findings.put(idle_time_of(statuses).count());
  for (const MemoryType memory : {MemoryType::kHost, MemoryType::kDevice}) {
    write_finding(findings, find_laggards(members_, statuses, memory));
  }
  for (const auto& [asker, ask] : std::exchange(askers_, {})) {
    control_.send_note(asker, start_note(Note::kFinding).put(ask.time).append(findings.bytes()));
  }
}

// A closing rank has posted all that it ever will, and its notes came before its answer.
void StatusQuery::fail_if_never_matched(const Operation& operation) const {
  if (of_peers_.started <= operation.still_since) return;
  const auto is_closing = [&](int rank) {
    const auto answer = of_peers_.statuses.find(rank);
    return rank != members_.rank() && answer != of_peers_.statuses.end() &&
           answer->second.is_closing && in(answer->second, MemoryType::kDevice).expected == 0;
  };
  const std::vector<int> unmatched = operation.unmatched();
  std::optional<int> lost;
  if (const auto found = std::ranges::find_if(unmatched, is_closing); found != unmatched.end()) {
    lost = *found;
  } else if (operation.needed().empty()) {  // A receive from any rank.
    for (int rank = members_.size() - 1; rank >= 0; --rank) {
      if (rank == members_.rank()) continue;
      if (!members_.has_departed(rank) && !is_closing(rank)) return;
      lost = rank;
    }
  }
  if (!lost) return;
  const Finding fall = blame_.describe_fall(*lost);
  blame_.fail_with(fall, ErrorCode::kPeerLost,
                   concat(members_.place(operation.describe()), ": ", fall.text));
}

void StatusQuery::explain_transfers() {
  of_peers_.number = 0;
  const Clock::duration idle_time = std::min(idle_time_of(of_peers_.statuses), this->idle_time());
  calls_.for_each_running([&](Operation& operation) {
    if (operation.call() != nullptr || !operation.stall) return;
    const std::vector<int> awaited = awaited_by(operation);
    if (!std::ranges::includes(of_peers_.ranks, awaited)) return;
    fail_if_never_matched(operation);
    record_finding(operation,
                   awaited.empty()
                       ? find_any_sender(members_, control_, of_peers_.statuses, of_peers_.ranks)
                       : find_unmatched(members_, of_peers_.statuses, awaited),
                   of_peers_.started, idle_time);
  });
}

void StatusQuery::tick(Clock::time_point now) {
  const auto is_over = [&](const Round& round) {
    return round.number != 0 && (now - round.started > kRoundTime || is_complete(round));
  };
  if (is_over(of_group_)) answer_askers();
  if (is_over(of_peers_)) explain_transfers();
  open_for_askers();
  if (!next_peers_.empty()) open(of_peers_, std::exchange(next_peers_, {}), false);
  if (wants_verdict_ && !is_answer_due(now)) ask(now, false);
}

RankStatus StatusQuery::own_status() const {
  RankStatus status{.hindrance = blame_.own_hindrance(),
                    .idle_time = idle_time(),
                    .unreachable = control_.unreachable(),
                    .is_closing = calls_.is_closing()};
  for (const MemoryType memory : {MemoryType::kHost, MemoryType::kDevice}) {
    const Operation* operation = calls_.running(memory);
    const Call* call = operation != nullptr ? operation->call() : nullptr;
    status.by_memory[static_cast<int>(memory)] = {
        .number = calls_.history(memory).number,
        .signature = calls_.history(memory).signature,
        .running = call != nullptr ? 1U : 0U,
        .expected = calls_.expects_calls(memory) ? 1U : 0U};
    if (call == nullptr) continue;
    if (!call->rejection.empty()) status.rejection = clipped(call->rejection);
    status.origins[static_cast<int>(memory)] = {std::string(text_of(call->origin.site)),
                                                recorder_.is_routine(*operation)};
  }
  if (status.hindrance.text.empty()) status.main_thread = where_is_main_thread();
  return status;
}

void StatusQuery::add_dump_details(RankStatus& status) const {
  const std::vector<RecordedCall> calls = recorder_.unfinished();
  for (const RecordedCall& call : calls) {
    CallStatus& own = status.by_memory[static_cast<std::size_t>(call.memory)];
    if (call.state == CallState::kQueued) {
      ++own.queued;
    } else if (!call.is_transfer()) {
      own.age_ns = nanoseconds_between(call.began, read_ticks());
    }
  }
  if (const RecordedCall* transfer = oldest_of(calls, true)) {
    status.transfer = transfer->describe(members_.global_ranks());
    status.transfer_peer = transfer->peer;
  }
  constexpr std::size_t kMostText = 500;
  Ticks earliest = ~Ticks{0};
  for (Watchdog* other : monitor_.groups()) {
    if (&other->members() == &members_) continue;
    const std::vector<RecordedCall> theirs = other->recorder().unfinished();
    const RecordedCall* call = oldest_of(theirs, false);
    if (call == nullptr || call->began > earliest) continue;
    earliest = call->began;
    status.elsewhere = other->members()
                           .place(call->describe(other->members().global_ranks()))
                           .substr(0, kMostText);
  }
}

void StatusQuery::on_status(int from, WireReader& reader) {
  const auto number = reader.get<std::uint32_t>();
  Round& round = number == of_group_.number ? of_group_ : of_peers_;
  if (number == 0 || number != round.number) return;
  RankStatus& status = round.statuses[from] = RankStatus::read(reader, members_.size());
  const std::chrono::nanoseconds open_for = Clock::now() - round.started;
  for (CallStatus& call : status.by_memory) {
    if (call.age_ns >= 0 && call.age_ns < open_for.count()) call.age_ns = CallStatus::kJustBegun;
  }
  if (&round == &of_group_ && is_complete(round)) answer_askers();
}

void StatusQuery::on_finding(WireReader& reader) {
  const Clock::time_point time{Clock::duration(reader.get<Clock::rep>())};
  const Clock::duration idle_time(reader.get<Clock::rep>());
  if (asked_ && time >= *asked_) asked_.reset();
  for (const MemoryType memory : {MemoryType::kHost, MemoryType::kDevice}) {
    Finding finding = read_finding(reader, members_.size());
    Operation* operation = calls_.running(memory);
    if (operation == nullptr || operation->call() == nullptr) continue;
    record_finding(*operation, std::move(finding), time, idle_time);
  }
}

void StatusQuery::on_note(Note kind, int from, WireReader& reader) {
  mute_.erase(from);
  if (kind == Note::kAsk) {
    add_asker(from, {reader.get<Clock::rep>(), reader.get<std::uint8_t>() != 0,
                     reader.get<std::uint8_t>() != 0});
    open_for_askers();
  } else if (kind == Note::kProbe) {
    WireWriter answer = start_note(Note::kStatus);
    answer.put(reader.get<std::uint32_t>());
    RankStatus status = own_status();
    if (reader.get<std::uint8_t>() != 0) {
      add_dump_details(status);
      monitor_.write_soon();
    }
    status.write(answer);
    control_.send_note(from, answer);
  } else if (kind == Note::kStatus) {
    on_status(from, reader);
  } else if (kind == Note::kFinding) {
    on_finding(reader);
  } else if (kind == Note::kVerdict && std::exchange(wants_verdict_, false)) {
    verdict_ = reader.get_text();
    asked_.reset();
  }
}

}  // namespace accl::runtime
