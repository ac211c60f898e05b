#include "runtime/monitor/roll_call.h"

#include <utility>

#include "runtime/endpoint.h"
#include "runtime/group.h"
#include "runtime/monitor/monitor.h"

namespace accl::runtime {
namespace {

// An idle rank looks at its sockets once a tick, and may first have to accept a connection.
constexpr auto kRollTime = std::chrono::milliseconds(1200);
constexpr auto kCallerPatience = kRollTime + std::chrono::milliseconds(800);
constexpr std::size_t kMostVerdictBytes = 16 * kKiB;

}  // namespace

void RollCall::send(int rank, Note kind, const WireWriter& body) {
  group_.send_note(rank, WireWriter().put(kind).append(body.bytes()));
}

void RollCall::ask() {
  if (is_asking()) return;
  verdict_.clear();
  if (group_.failed()) return;  // Its error is the verdict.
  if (group_.has_formed()) {
    ask(0);
  } else {
    verdict_ = "it is starting: some of its ranks have yet to join";
  }
}

void RollCall::ask(int caller) {
  caller_ = caller;
  asked_ = Clock::now();
  if (!group_.has_departed(caller)) send(caller, Note::kAsk);
}

void RollCall::tick(Clock::time_point now) {
  if (round_ && now - round_->started > kRollTime) close_round();
  if (!caller_ || *caller_ == group_.rank()) return;
  if (group_.has_departed(*caller_) || now - asked_ > kCallerPatience) {
    ask(*caller_ == 0 ? group_.size() - 1 : group_.rank());
  }
}

void RollCall::open_round(int asker) {
  if (!round_) {
    round_ = {.started = Clock::now()};
    ++rounds_;
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (!group_.has_departed(rank)) send(rank, Note::kCall, WireWriter().put(rounds_));
    }
  }
  round_->askers.insert(asker);
}

void RollCall::take(int from, WireReader& reader) {
  if (!round_ || reader.get<std::uint32_t>() != rounds_) return;
  Standing& standing = round_->standings[from] = Standing::read(reader);
  const std::chrono::nanoseconds open_for = Clock::now() - round_->started;
  for (Standing::Place& place : standing.lanes) {
    if (place.age_ns >= 0 && place.age_ns < open_for.count()) place.age_ns = Standing::kJustBegun;
  }
  std::size_t accounted_for = round_->standings.size();
  for (const auto& [rank, departure] : group_.departures()) {
    if (!round_->standings.contains(rank)) ++accounted_for;
  }
  if (std::cmp_equal(accounted_for, group_.size())) close_round();
}

void RollCall::close_round() {
  const Round round = *std::exchange(round_, std::nullopt);
  WireWriter verdict;
  verdict.put_text(judge_standings(group_, round.standings).substr(0, kMostVerdictBytes));
  for (const int asker : round.askers) send(asker, Note::kVerdict, verdict);
}

bool RollCall::owns(std::span<const std::byte> note) {
  if (note.size() < sizeof(Note)) return false;
  const auto kind = WireReader(note).get<Note>();
  return kind >= Note::kAsk && kind <= Note::kVerdict;
}

void RollCall::on_note(int from, std::span<const std::byte> note) {
  WireReader reader(note);
  switch (reader.get<Note>()) {
    case Note::kAsk:
      open_round(from);
      break;
    case Note::kCall: {
      WireWriter answer;
      Standing::of(group_).write(answer.put(reader.get<std::uint32_t>()));
      send(from, Note::kStanding, answer);
      group_.endpoint().monitor().write_soon();
      break;
    }
    case Note::kStanding:
      take(from, reader);
      break;
    case Note::kVerdict:
      if (!caller_) break;
      verdict_ = reader.get_text();
      caller_.reset();
      break;
  }
}

}  // namespace accl::runtime
