#include "runtime/health.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "runtime/endpoint.h"
#include "runtime/group.h"

namespace accl::runtime {
namespace {

using std::chrono::milliseconds;

constexpr int kSurveyor = 0;
constexpr auto kPingAfter = milliseconds(300);
constexpr auto kAskEvery = milliseconds(1000);
constexpr auto kSurveyTime = milliseconds(700);
constexpr auto kAnswerTime = milliseconds(1500);
constexpr auto kWarnAfter = milliseconds(30000);
// A rank that failed tells why before it goes. This lets the news arrive by any route, so that we
// blame the first to fall and not a neighbour of it.
constexpr auto kBlameDelay = milliseconds(150);
constexpr std::size_t kMostTextBytes = 8 * kKiB;

std::string_view clipped(std::string_view text) { return text.substr(0, kMostTextBytes); }

}  // namespace

WireWriter Health::start(Note kind) {
  WireWriter writer;
  writer.put(static_cast<std::uint32_t>(kind));
  return writer;
}

void Health::send(int rank, const WireWriter& note) {
  group_.messenger().send_control(group_.card(rank).endpoint, group_.id(), note.bytes());
}

void Health::announce(const Error& error) {
  WireWriter note = start(Note::kFailure);
  note.put_error(error);
  // Rank 0 passes the news on to all. Without it, those who know that it has gone must.
  const bool tells_all = group_.rank() == kSurveyor || group_.has_departed(kSurveyor);
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank() && !group_.has_departed(rank) &&
        (tells_all || rank == kSurveyor || group_.messenger().knows(group_.card(rank).endpoint))) {
      send(rank, note);
    }
  }
}

void Health::tick(Clock::time_point now) {
  // If this process was itself stopped, its peers are not to blame for the time that passed.
  const bool was_stopped = now - std::exchange(last_tick_, now) > kAskEvery;
  group_.for_each_running([&](Operation& operation) {
    if (std::exchange(operation.moved, false) || was_stopped) {
      operation.still_since = now;
    } else {
      watch(operation, now);
    }
  });
  if (survey_.open && now - survey_.started > kSurveyTime) close_survey();
}

void Health::watch(Operation& operation, Clock::time_point now) {
  const auto where = [&] { return group_.describe(operation); };
  for (const auto& [rank, departure] : group_.departures()) {
    if (now - departure.time >= kBlameDelay && operation.needs(rank)) {
      fail_for({rank}, ErrorCode::kPeerLost, where(), ": ", group_.describe(rank), " ",
               departure.what());
    }
  }
  const Clock::duration waited = now - operation.still_since;
  if (waited >= kPingAfter) ping(operation);
  const bool is_collective = operation.call() != nullptr;
  if (is_collective &&
      (operation.disputed || waited >= std::min(kAskEvery, operation.timeout / 4))) {
    ask(now);
  }
  const bool late = waited >= operation.timeout;
  if (!late && (operation.warned || waited < std::min(kWarnAfter, operation.timeout / 2))) return;
  auto [why, culprits] = explain(operation, now);
  if (why.empty()) return;
  why += find_obstacle();
  if (late) {
    fail_for(std::move(culprits), ErrorCode::kTimeout, where(), ": rank ", group_.rank(),
             " timed out after ", to_seconds(operation.timeout), " s: ", why);
  }
  operation.warned = true;
  log_warning(concat(where(), ": rank ", group_.rank(), " is still waiting: ", why));
}

std::vector<int> Health::awaited_by(const Operation& operation) const {
  std::vector<int> awaited;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (operation.needs(rank)) awaited.push_back(rank);
  }
  return awaited;
}

// Empty while the answer may yet come.
Finding Health::explain(const Operation& operation, Clock::time_point now) const {
  if (const Call* call = operation.call()) {
    const bool surveyor_silent = unanswered_since_ && now - *unanswered_since_ > kAnswerTime;
    if (!surveyor_silent) {
      return answered_ > operation.still_since ? findings_[static_cast<int>(call->lane())]
                                               : Finding{};
    }
    if (!group_.has_departed(kSurveyor))
      return {describe_silent(group_.describe(kSurveyor)), {kSurveyor}};
  }
  const std::vector<int> awaited = awaited_by(operation);
  if (awaited.empty()) return {"no rank has made a matching call", {}};
  return {concat(awaited.size() == 1 ? group_.describe(awaited[0]) : describe_ranks(awaited),
                 " made no matching call"),
          awaited};
}

std::string Health::find_obstacle() const {
  for (int rank = 0; rank < group_.size(); ++rank) {
    const std::string obstacle = group_.messenger().obstacle(group_.card(rank).endpoint);
    if (!obstacle.empty()) return concat("; ", group_.describe(rank), " ", obstacle);
  }
  return {};
}

// A rank that leaves tells only those that are connected to it, and so does a death. Any note
// makes the connection, and gets an answer if the rank has already left, so once is enough.
void Health::ping(const Operation& operation) {
  for (const int rank : awaited_by(operation)) {
    if (group_.is_local(rank) || group_.has_departed(rank)) continue;
    if (pinged_.insert(rank).second) send(rank, start(Note::kPing));
  }
}

void Health::ask(Clock::time_point now) {
  if (now - asked_ < (answered_ > asked_ ? kAskEvery / 2 : kAskEvery)) return;
  asked_ = now;
  if (!unanswered_since_) unanswered_since_ = now;
  send(kSurveyor, start(Note::kAsk));
}

void Health::dispute(const Operation& operation, bool on_counts) {
  if (!on_counts) {
    asked_ = {};
    ask(Clock::now());
    return;
  }
  const Call& call = *operation.call();
  for (int rank = 0; rank < group_.size(); ++rank) {
    send(rank, start(Note::kCount)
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

Status Health::own_status() const {
  Status status;
  for (const Lane lane : {Lane::kHost, Lane::kDevice}) {
    const Operation* operation = group_.running(lane);
    const Call* call = operation != nullptr ? operation->call() : nullptr;
    status.lanes[static_cast<int>(lane)] = {.number = group_.history(lane).number,
                                            .signature = group_.history(lane).signature,
                                            .running = call != nullptr ? 1U : 0U,
                                            .expected = group_.expects_calls(lane) ? 1U : 0U};
    if (call != nullptr && !call->rejection.empty()) status.rejection = clipped(call->rejection);
  }
  return status;
}

void Health::open_survey(int asker) {
  if (!survey_.open) {
    survey_ = {.number = survey_.number + 1, .started = Clock::now(), .open = true};
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (!group_.has_departed(rank)) send(rank, start(Note::kProbe).put(survey_.number));
    }
  }
  survey_.askers.insert(asker);
}

void Health::close_survey() {
  survey_.open = false;
  if (const std::optional<Finding> mismatch = find_mismatch(group_, survey_.statuses)) {
    fail_for(mismatch->ranks, ErrorCode::kMismatch, mismatch->text);
  }
  WireWriter note = start(Note::kFinding);
  for (const Lane lane : {Lane::kHost, Lane::kDevice}) {
    const Finding finding = find_laggards(group_, survey_.statuses, lane);
    // Half as long as other texts, to leave room for the ranks.
    note.put_text(finding.text.substr(0, kMostTextBytes / 2)).put_ranks(finding.ranks);
  }
  for (const int asker : survey_.askers) send(asker, note);
}

void Health::on_note(int from, std::span<const std::byte> note) {
  WireReader reader(note);
  switch (static_cast<Note>(reader.get_below(static_cast<std::size_t>(Note::kPing) + 1))) {
    case Note::kFailure:
      throw reader.get_error(group_.size());
    case Note::kAsk:
      open_survey(from);
      break;
    case Note::kProbe: {
      WireWriter answer = start(Note::kStatus);
      own_status().write(answer.put(reader.get<std::uint32_t>()));
      send(from, answer);
      break;
    }
    case Note::kStatus:
      if (!survey_.open || reader.get<std::uint32_t>() != survey_.number) break;
      survey_.statuses[from] = Status::read(reader);
      if (std::cmp_equal(survey_.statuses.size(), group_.size())) close_survey();
      break;
    case Note::kFinding:
      for (Finding& finding : findings_)
        finding = {reader.get_text(), reader.get_ranks(group_.size())};
      answered_ = Clock::now();
      unanswered_since_.reset();
      break;
    case Note::kCount:
      compare_count(from, reader);
      break;
    case Note::kPing:
      break;
  }
}

}  // namespace accl::runtime
