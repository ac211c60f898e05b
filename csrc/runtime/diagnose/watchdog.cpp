#include "runtime/diagnose/watchdog.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/log.h"
#include "runtime/core/call_sites.h"
#include "runtime/diagnose/monitor.h"

namespace accl::runtime {
namespace {

using std::chrono::milliseconds;

constexpr int kRelay = 0;  // Passes the news of a failure on to all.
constexpr auto kPingAfter = milliseconds(300);
constexpr auto kAskAfter = milliseconds(1000);
// For a chain of waits to be followed to its end, even past a coordinator that is frozen.
constexpr auto kTracingTime = milliseconds(8000);

// The longer a call has waited, the less often its finding is renewed.
Clock::duration shelf_life(Clock::duration waited) {
  return std::clamp<Clock::duration>(waited / 8, kAskAfter / 2, 5 * kAskAfter);
}

}  // namespace

Watchdog::Watchdog(const ExecContext& context, ControlPlane& control, Monitor& monitor,
                   FlightRecorder& recorder)
    : members_(context.members),
      control_(control),
      calls_(context.calls),
      status_(context.status),
      monitor_(monitor),
      recorder_(recorder),
      blame_(context, monitor),
      query_(context, monitor, recorder, blame_) {}

void Watchdog::announce(const Error& error) {
  failure_ = start_note(Note::kFailure).put(status_.origins()).put_error(error);
  // Without the relay, those who know that it has gone must tell all.
  const bool tells_all = members_.rank() == kRelay || members_.has_departed(kRelay);
  control_.broadcast(failure_, [&](int rank) { return tells_all || rank == kRelay; });
}

void Watchdog::repeat_failure(int to) {
  if (!failure_.bytes().empty()) control_.send_note(to, failure_);
}

void Watchdog::share_trouble(const Error& error) {
  const Finding trouble{.text = error.what(),
                        .ranks = {error.ranks().begin(), error.ranks().end()},
                        .origins = status_.origins()};
  for (Watchdog* other : monitor_.groups()) {
    if (other == this || other->status_.failed() || !other->members_.is_assigned()) continue;
    other->blame_.share_trouble(members_, trouble);
  }
}

void Watchdog::tick(Clock::time_point now) {
  const bool was_stopped = std::exchange(woke_, control_.woke()) != control_.woke();
  if (was_stopped) query_.start_over();

  P2pQueue::Progress transfers = calls_.take_transfer_progress();
  if (transfers.has_bulk) query_.on_data_moved(now);
  calls_.for_each_running([&](Operation& operation) {
    const std::size_t pulses = operation.pulses();
    operation.moved |= std::exchange(operation.pulses_seen, pulses) != pulses;
    // Short calls do not count as data that moves, or a heartbeat would keep a hung job alive.
    if (!std::exchange(operation.is_new, false) && operation.moved) {
      query_.on_data_moved(now);
      if (operation.sequence != 0)
        transfers.earliest = std::min(transfers.earliest, operation.sequence);
    }
    const bool waits_its_turn = operation.sequence > transfers.earliest;
    if (std::exchange(operation.moved, false) || waits_its_turn || was_stopped) {
      operation.restart_clock(now);
    } else {
      watch(operation, now);
    }
  });
  query_.tick(now);
  blame_.tick(now);
}

void Watchdog::watch(Operation& operation, Clock::time_point now) {
  const auto where = [&] { return members_.place(operation.describe()); };
  if (const std::optional<Finding> lost = blame_.find_lost(operation, now)) {
    blame_.fail_with(*lost, ErrorCode::kPeerLost, concat(where(), ": ", lost->text));
  }
  if (!calls_.is_awaited(operation)) {
    if (operation.next_ping == Clock::time_point()) ping(operation, now, {});
    operation.restart_clock(now);
    return;
  }
  const Clock::time_point since = operation.still_since;
  const Clock::duration waited = now - since;
  if (waited >= kPingAfter && now >= operation.next_ping) {
    ping(operation, now, std::min<Clock::duration>(waited, operation.timeout) / 4);
  }
  if (operation.dispute == Operation::Dispute::kNone &&
      waited < std::min(kAskAfter, operation.timeout / 4))
    return;
  if (!operation.stall) {
    operation.stall = std::make_unique<Stall>(
        Stall{.heard_at = since, .next_warning = first_warning(operation.timeout)});
  }
  Stall& stall = *operation.stall;

  // A program that sets no timeout waits for ever for a slow rank, but not for a silent one.
  const bool is_endless = operation.timeout >= kNoTimeout ||
                          (operation.call() != nullptr && operation.call()->waits_for_late_ranks);
  const milliseconds limit = operation.timeout >= kNoTimeout ? kLastResort : operation.timeout;
  Clock::time_point deadline = (is_endless ? stall.heard_at : since) + limit;
  // The rank that is awaited may be about to find out whom it awaits itself.
  if (stall.finding.kind == Finding::Kind::kBehind && stall.finding.cause.empty()) {
    deadline = std::max(deadline, since + std::min(3 * limit, kTracingTime));
  }
  // Only a status query that began after the time was up may name a rank.
  const Clock::time_point due = now >= deadline ? deadline : since + stall.next_warning;
  if (stall.found_at < std::min(due, now - (now >= due ? Clock::duration() : shelf_life(waited)))) {
    query_.inquire(operation, now);
  } else if (now >= deadline) {
    blame_.fail_with(stall.finding, ErrorCode::kTimeout,
                     concat(where(), ": rank ", members_.global_rank(), " timed out after ",
                            to_seconds(limit), " s: ", explain(operation)));
  } else if (now >= due) {
    warn(operation, now);
    stall.next_warning *= 2;
  }
}

// Thousands of transfers may wait for one reason.
void Watchdog::warn(const Operation& operation, Clock::time_point now) {
  const Clock::duration waited = operation.stall->next_warning;
  if (operation.call() == nullptr) {
    if (now - transfer_warned_at_ < waited / 4) return;
    transfer_warned_at_ = now;
  }
  log_warning(concat(members_.place(operation.describe()), ": rank ", members_.global_rank(),
                     " is still waiting after ", to_seconds(waited), " s: ", explain(operation)));
}

std::optional<Watchdog::Standstill> Watchdog::standstill(Clock::time_point now) const {
  const Operation* oldest = nullptr;
  calls_.for_each_running([&](const Operation& operation) {
    if (!operation.stall || operation.stall->finding.text.empty()) return;
    if (oldest == nullptr || operation.still_since < oldest->still_since) oldest = &operation;
  });
  if (oldest == nullptr) return {};
  const auto waited = std::chrono::round<std::chrono::seconds>(now - oldest->still_since);
  const std::string_view site = innermost_frames(text_of(site_of(*oldest)));
  return Standstill{oldest->still_since,
                    concat("after ", waited.count(), " s in ", members_.place(oldest->describe()),
                           site.empty() ? "" : " at ", site, ": ", explain(*oldest))};
}

std::string Watchdog::explain(const Operation& operation) const {
  const Finding& finding = operation.stall->finding;
  std::string text = finding.text;
  const std::vector<int> awaited = awaited_by(operation);
  if (finding.kind == Finding::Kind::kNobody && !awaited.empty()) {
    text += concat(" to ", name_ranks(members_, awaited));
  }
  if (finding.hops != 0 && !finding.cause.empty()) text += "; the cause is " + finding.cause;
  const auto own = std::ranges::find(finding.waits, describe_wait(members_, operation));
  if (own != finding.waits.end()) {
    text += "; this is a deadlock: " + *own;
    for (const std::string& wait : std::span(finding.waits.begin(), own)) text += ", while " + wait;
  }
  const auto obstacle_to = [&](int rank) {
    return control_.messenger().obstacle(members_.info(rank).worker);
  };
  for (const int rank : finding.ranks) {
    if (!obstacle_to(rank).empty())
      return concat(text, "; ", members_.name(rank), " ", obstacle_to(rank));
  }
  for (int rank = 0; rank < members_.size(); ++rank) {
    if (obstacle_to(rank).empty()) continue;
    return concat(text, "; as rank ", members_.global_rank(), " sees it, ", members_.name(rank),
                  " ", obstacle_to(rank));
  }
  return text;
}

// A rank that leaves tells only those that are connected to it, and so does a death. Any note
// makes the connection, and gets an answer if the rank has already left. Later pings find a link
// that has broken between two ranks which both still answer a status query.
void Watchdog::ping(Operation& operation, Clock::time_point now, Clock::duration pause) {
  operation.next_ping = now + pause;
  for (const int rank : awaited_by(operation)) {
    if (members_.is_local(rank) || members_.has_departed(rank)) continue;
    if (control_.expect_answer(rank, now)) control_.send_note(rank, start_note(Note::kPing));
  }
}

void Watchdog::dispute(const Operation& operation) {
  if (operation.dispute != Operation::Dispute::kCounts) {
    query_.ask(Clock::now());
    return;
  }
  const Call& call = *operation.call();
  for (int rank = 0; rank < members_.size(); ++rank) {
    control_.send_note(rank, start_note(Note::kCount)
                                 .put(static_cast<std::uint32_t>(call.memory()))
                                 .put(std::uint64_t{call.input[rank].size()}));
  }
}

void Watchdog::compare_count(int from, WireReader& reader) {
  const Operation* operation =
      calls_.running(static_cast<MemoryType>(reader.get_below(kMemoryTypes)));
  if (operation == nullptr || operation->call() == nullptr || !operation->call()->uneven()) return;
  const Call& call = *operation->call();
  const auto sent = reader.get<std::uint64_t>();
  const std::size_t expected = call.output[from].size();
  if (sent == expected) return;
  const std::string_view site = innermost_frames(text_of(call.origin.site));
  const std::size_t element = size_of(call.signature.type);
  fail_for({from, members_.rank()}, ErrorCode::kMismatch, members_.place(operation->describe()),
           ": ", members_.describe(from), " sends ", sent / element, " elements to ",
           members_.describe(members_.rank()), ", which expects ", expected / element,
           site.empty() ? "" : " at ", site);
}

void Watchdog::on_note(Note kind, int from, WireReader& reader) {
  if (kind == Note::kFailure) {
    status_.trace_to(reader.get<Origins>());
    throw reader.get_error(members_.size());
  }
  if (kind == Note::kPing) {
    control_.send_note(from, start_note(Note::kPong));
  } else if (kind == Note::kCount) {
    compare_count(from, reader);
  } else if (kind == Note::kAskRecord || kind == Note::kRecordPiece) {
    monitor_.server().on_note(kind, members_, control_, from, reader);
  } else if (kind == Note::kDeath) {
    blame_.share_death(read_finding(reader, members_.size()));
  } else if (kind == Note::kTrouble) {
    blame_.on_trouble(from, read_finding(reader, members_.size()));
  } else {
    query_.on_note(kind, from, reader);
  }
}

}  // namespace accl::runtime
