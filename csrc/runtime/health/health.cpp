#include "runtime/health/health.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/log.h"
#include "runtime/endpoint.h"
#include "runtime/group.h"

namespace accl::runtime {
namespace {

using std::chrono::milliseconds;

constexpr int kRelay = 0;  // Passes the news of a failure on to all.
constexpr auto kPingAfter = milliseconds(300);
constexpr auto kPongTime = milliseconds(500);
constexpr std::size_t kMostUnreachable = 256;  // So that the list fits in a note.
constexpr auto kAskAfter = milliseconds(1000);
// For a chain of waits to be followed to its end, even past a surveyor that is frozen.
constexpr auto kTracingTime = milliseconds(8000);
constexpr auto kLongestTick = milliseconds(1000);

// The longer a call has waited, the less often its finding is renewed.
Clock::duration shelf_life(Clock::duration waited) {
  return std::clamp<Clock::duration>(waited / 8, kAskAfter / 2, 5 * kAskAfter);
}

}  // namespace

void Health::announce(const Error& error) {
  failure_ = start_note(Note::kFailure).put(blame_.origins()).put_error(error);
  // Without the relay, those who know that it has gone must tell all.
  const bool tells_all = group_.rank() == kRelay || group_.has_departed(kRelay);
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank() && !group_.has_departed(rank) &&
        (tells_all || rank == kRelay || group_.messenger().knows(group_.card(rank).endpoint))) {
      group_.send_note(rank, failure_);
    }
  }
}

void Health::repeat_failure(int from, std::span<const std::byte> note) {
  WireReader reader(note);
  if (failure_.bytes().empty() || read_kind(reader) == Note::kFailure) return;
  group_.send_note(from, failure_);
}

void Health::tick(Clock::time_point now) {
  // If this process was itself stopped, its peers are not to blame for the time that passed.
  const bool was_stopped = now - std::exchange(last_tick_, now) > kLongestTick;
  if (was_stopped) {
    surveys_.start_over();
    unanswered_.clear();
  }
  P2pQueue::Progress transfers = group_.take_transfer_progress();
  if (transfers.has_bulk) data_moved_at_ = now;
  group_.for_each_running([&](Operation& operation) {
    const std::size_t pulses = operation.pulses();
    operation.moved |= std::exchange(operation.pulses_seen, pulses) != pulses;
    // Short calls do not count as data that moves, or a heartbeat would keep a hung job alive.
    if (!std::exchange(operation.is_new, false) && operation.moved) {
      data_moved_at_ = now;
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
  surveys_.tick(now);
  blame_.tick(now);
}

void Health::watch(Operation& operation, Clock::time_point now) {
  const auto where = [&] { return group_.describe(operation); };
  if (const std::optional<Finding> lost = blame_.find_lost(operation, now)) {
    blame_.fail_with(*lost, ErrorCode::kPeerLost, concat(where(), ": ", lost->text));
  }
  if (!group_.is_awaited(operation)) {
    if (operation.next_ping == Clock::time_point()) ping(operation, now, {});
    operation.restart_clock(now);
    return;
  }
  const Clock::time_point since = operation.still_since;
  const Clock::duration waited = now - since;
  if (waited >= kPingAfter && now >= operation.next_ping) {
    ping(operation, now, std::min<Clock::duration>(waited, operation.timeout) / 4);
  }
  if (!operation.disputed && waited < std::min(kAskAfter, operation.timeout / 4)) return;
  if (!operation.stall) {
    operation.stall = std::make_unique<Stall>(
        Stall{.heard_at = since, .next_warning = first_warning(operation.timeout)});
  }
  Stall& stall = *operation.stall;

  // A program that sets no timeout waits for ever for a slow rank, but not for a silent one.
  const bool is_endless = operation.timeout >= kNoTimeout;
  const milliseconds limit = is_endless ? kLastResort : operation.timeout;
  Clock::time_point deadline = (is_endless ? stall.heard_at : since) + limit;
  // The rank that is awaited may be about to find out whom it awaits itself.
  if (stall.finding.kind == Finding::Kind::kBehind && stall.finding.cause.empty()) {
    deadline = std::max(deadline, since + std::min(3 * limit, kTracingTime));
  }
  // Only a survey that began after the time was up may name a rank.
  const Clock::time_point due = now >= deadline ? deadline : since + stall.next_warning;
  if (stall.found_at < std::min(due, now - (now >= due ? Clock::duration() : shelf_life(waited)))) {
    surveys_.inquire(operation, now);
  } else if (now >= deadline) {
    blame_.fail_with(stall.finding, ErrorCode::kTimeout,
                     concat(where(), ": rank ", group_.rank(), " timed out after ",
                            to_seconds(limit), " s: ", explain(operation)));
  } else if (now >= due) {
    warn(operation, now);
    stall.next_warning *= 2;
  }
}

// Thousands of transfers may wait for one reason.
void Health::warn(const Operation& operation, Clock::time_point now) {
  const Clock::duration waited = operation.stall->next_warning;
  if (operation.call() == nullptr) {
    if (now - transfer_warned_at_ < waited / 4) return;
    transfer_warned_at_ = now;
  }
  log_warning(concat(group_.describe(operation), ": rank ", group_.rank(),
                     " is still waiting after ", to_seconds(waited), " s: ", explain(operation)));
}

std::string Health::explain(const Operation& operation) const {
  const Finding& finding = operation.stall->finding;
  std::string text = finding.text;
  const std::vector<int> awaited = awaited_by(operation);
  if (finding.kind == Finding::Kind::kNobody && !awaited.empty()) {
    text += concat(" to ", name_ranks(group_, awaited));
  }
  if (finding.hops != 0 && !finding.cause.empty()) text += "; the cause is " + finding.cause;
  const auto obstacle_to = [&](int rank) {
    return group_.messenger().obstacle(group_.card(rank).endpoint);
  };
  for (const int rank : finding.ranks) {
    if (!obstacle_to(rank).empty()) return concat(text, "; rank ", rank, " ", obstacle_to(rank));
  }
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (obstacle_to(rank).empty()) continue;
    return concat(text, "; as rank ", group_.rank(), " sees it, rank ", rank, " ",
                  obstacle_to(rank));
  }
  return text;
}

// A rank that leaves tells only those that are connected to it, and so does a death. Any note
// makes the connection, and gets an answer if the rank has already left. Later pings find a link
// that has broken between two ranks which both still answer a survey.
void Health::ping(Operation& operation, Clock::time_point now, Clock::duration pause) {
  operation.next_ping = now + pause;
  for (const int rank : awaited_by(operation)) {
    if (group_.is_local(rank) || group_.has_departed(rank)) continue;
    if (unanswered_.emplace(rank, now).second) group_.send_note(rank, start_note(Note::kPing));
  }
}

std::vector<int> Health::unreachable() const {
  std::vector<int> ranks;
  for (const auto& [rank, since] : unanswered_) {
    if (Clock::now() - since > kPongTime && ranks.size() < kMostUnreachable) ranks.push_back(rank);
  }
  return ranks;
}

Clock::duration Health::idle_time() const {
  return data_moved_at_ ? Clock::now() - *data_moved_at_ : Clock::duration(kNoTimeout);
}

void Health::dispute(const Operation& operation, bool on_counts) {
  if (!on_counts) {
    surveys_.ask(Clock::now());
    return;
  }
  const Call& call = *operation.call();
  for (int rank = 0; rank < group_.size(); ++rank) {
    group_.send_note(rank, start_note(Note::kCount)
                               .put(static_cast<std::uint32_t>(call.lane()))
                               .put(std::uint64_t{call.input[rank].size()}));
  }
}

void Health::compare_count(int from, WireReader& reader) {
  const Operation* operation = group_.running(static_cast<Lane>(reader.get_below(kLaneCount)));
  if (operation == nullptr || operation->call() == nullptr || !operation->call()->uneven()) return;
  const Call& call = *operation->call();
  const auto sent = reader.get<std::uint64_t>();
  const std::size_t expected = call.output[from].size();
  if (sent == expected) return;
  const std::size_t element = size_of(call.signature.type);
  fail_for({from, group_.rank()}, ErrorCode::kMismatch, group_.describe(*operation), ": ",
           group_.describe(from), " sends ", sent / element, " elements to ",
           group_.describe(group_.rank()), ", which expects ", expected / element);
}

void Health::on_note(int from, std::span<const std::byte> note) {
  WireReader reader(note);
  const Note kind = read_kind(reader);
  if (kind == Note::kFailure) {
    blame_.trace_to(reader.get<Origins>());
    throw reader.get_error(group_.size());
  }
  if (kind == Note::kPing) {
    group_.send_note(from, start_note(Note::kPong));
  } else if (kind == Note::kCount) {
    compare_count(from, reader);
  } else if (kind == Note::kDeath) {
    blame_.share_death(read_finding(reader, group_.size()));
  } else if (kind == Note::kTrouble) {
    blame_.on_trouble(from, read_finding(reader, group_.size()));
  } else {
    surveys_.on_note(kind, from, reader);
  }
}

}  // namespace accl::runtime
