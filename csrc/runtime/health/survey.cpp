#include "runtime/health/survey.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "runtime/group.h"

namespace accl::runtime {
namespace {

constexpr auto kSurveyTime = std::chrono::milliseconds(700);
// An asker may have to sit out one survey before its own.
constexpr auto kAnswerTime = (2 * kSurveyTime) + std::chrono::milliseconds(400);
// How long a mismatch waits for the remaining ranks' calls, which show who is the odd one out.
constexpr auto kMajorityTime = std::chrono::milliseconds(400);
// In a larger group, a receive from any rank connects to them all only once its time is up.
constexpr int kMostIdleProbes = 64;
// What each rank adds to a survey's work, generously.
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

// Whether all ranks have begun the same calls.
bool are_level(const Statuses& statuses) {
  const auto numbers = [](const auto& entry) {
    return std::pair(in(entry.second, Lane::kHost).number, in(entry.second, Lane::kDevice).number);
  };
  return std::ranges::adjacent_find(statuses, std::not_equal_to(), numbers) == statuses.end();
}

// Any rank could be the sender, so the suspects are those with something amiss.
Finding find_any_sender(const Group& group, const Statuses& statuses, const std::set<int>& asked) {
  std::vector<int> suspects;
  std::vector<int> gone;
  for (const int rank : asked) {
    if (group.may_have_closed(rank)) gone.push_back(rank);
    if (rank == group.rank() || group.has_departed(rank)) continue;
    const auto answer = statuses.find(rank);
    if (answer == statuses.end() || !answer->second.hindrance.cause.empty())
      suspects.push_back(rank);
  }
  if (!suspects.empty()) return find_unmatched(group, statuses, suspects);
  std::string text = "no rank has made a matching call";
  if (!gone.empty()) text += concat(", and ", name_ranks(group, gone), " cannot be reached");
  return {std::move(text)};
}

}  // namespace

// A whole host may be down, and after two such the likeliest to be cut off is this one.
int Surveys::choose_surveyor() const {
  const plan::Topology& topology = group_.topology();
  for (int rank = 0; rank < group_.size() && mute_.size() <= 2; ++rank) {
    if (group_.has_departed(rank) || mute_.contains(rank)) continue;
    const auto is_beside = [&](int other) {
      return topology.host_of(other) == topology.host_of(rank);
    };
    if (group_.is_local(rank) || (mute_.size() < 2 && std::ranges::none_of(mute_, is_beside))) {
      return rank;
    }
  }
  return group_.rank();
}

void Surveys::ask(Clock::time_point now) {
  if (!asked_) {
    asked_ = now;
    surveyor_ = choose_surveyor();
  }
  group_.send_note(surveyor_, start_note(Note::kAsk).put(now.time_since_epoch().count()));
}

void Surveys::inquire(const Operation& operation, Clock::time_point now) {
  if (operation.call() == nullptr) {
    if (of_peers_.number != 0) return;
    const std::vector<int> awaited = awaited_by(operation);
    next_peers_.insert(awaited.begin(), awaited.end());
    if (!awaited.empty()) return;
    // A receive that names no peer. With this rank in it, the survey is never empty.
    const bool asks_all =
        group_.size() <= kMostIdleProbes || now - operation.still_since >= operation.timeout;
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (asks_all || rank == group_.rank()) next_peers_.insert(rank);
    }
    return;
  }
  if (asked_ && !group_.has_departed(surveyor_)) {
    if (now - *asked_ < kAnswerTime + (10 * kTimePerRank * group_.size())) return;
    if (surveyor_ != group_.rank()) mute_.insert(surveyor_);
  }
  asked_.reset();
  ask(now);
}

void Surveys::start_over() {
  asked_.reset();
  of_group_.number = of_peers_.number = 0;
  next_askers_.merge(askers_);
}

void Surveys::open(Survey& survey, std::set<int> ranks) {
  survey = {.number = ++surveys_, .started = Clock::now(), .ranks = std::move(ranks)};
  for (const int rank : survey.ranks) {
    if (group_.has_departed(rank)) continue;
    group_.send_note(rank, start_note(Note::kProbe).put(survey.number));
  }
}

bool Surveys::is_complete(const Survey& survey) const {
  return survey.statuses.size() + group_.departures().size() >= survey.ranks.size() &&
         std::ranges::all_of(survey.ranks, [&](int rank) {
           return survey.statuses.contains(rank) || group_.has_departed(rank);
         });
}

void Surveys::open_for_askers() {
  if (of_group_.number != 0 || next_askers_.empty()) return;
  if (Clock::now() - of_group_.started < kTimePerRank * group_.size()) return;
  askers_ = std::exchange(next_askers_, {});
  std::set<int> all;
  for (int rank = 0; rank < group_.size(); ++rank) all.insert(all.end(), rank);
  open(of_group_, std::move(all));
}

void Surveys::answer_askers() {
  of_group_.number = 0;
  const Statuses& statuses = of_group_.statuses;
  if (const std::optional<Finding> mismatch = find_mismatch(group_, statuses)) {
    if (!mismatch_since_) mismatch_since_ = Clock::now();
    if (are_level(statuses) || Clock::now() - *mismatch_since_ > kMajorityTime) {
      fail_for(mismatch->ranks, ErrorCode::kMismatch, mismatch->text);
    }
    next_askers_.merge(askers_);
    return;
  }
  // No rank ends a call that another has yet to make, so one that has gone will be missed.
  const std::optional<Finding> gone = blame_.find_first_gone(of_group_.started - Blame::kDelay);
  if (const std::optional<MissedCall> missed = find_call_not_made(group_, statuses)) {
    const auto closing =
        std::ranges::find_if(missed->ranks, [&](int rank) { return statuses.at(rank).is_closing; });
    if (gone || closing != missed->ranks.end()) {
      const Finding fall = gone ? *gone : blame_.describe_fall(*closing);
      blame_.fail_with(fall, ErrorCode::kPeerLost, concat(missed->call, ": ", fall.text));
    }
  }
  WireWriter findings;
  findings.put(idle_time_of(statuses).count());
  for (const Lane lane : {Lane::kHost, Lane::kDevice}) {
    write_finding(findings, find_laggards(group_, statuses, lane));
  }
  for (const auto& [asker, time] : std::exchange(askers_, {})) {
    group_.send_note(asker, start_note(Note::kFinding).put(time).append(findings.bytes()));
  }
}

// A closing rank has posted all that it ever will, and its notes came before its answer.
void Surveys::fail_if_never_matched(const Operation& operation) const {
  if (of_peers_.started <= operation.still_since) return;
  const auto is_closing = [&](int rank) {
    const auto answer = of_peers_.statuses.find(rank);
    return rank != group_.rank() && answer != of_peers_.statuses.end() &&
           answer->second.is_closing && in(answer->second, Lane::kDevice).expected == 0;
  };
  const std::vector<int> unmatched = operation.unmatched();
  std::optional<int> lost;
  if (const auto found = std::ranges::find_if(unmatched, is_closing); found != unmatched.end()) {
    lost = *found;
  } else if (operation.needed().empty()) {  // A receive from any rank.
    for (int rank = group_.size() - 1; rank >= 0; --rank) {
      if (rank == group_.rank()) continue;
      if (!group_.has_departed(rank) && !is_closing(rank)) return;
      lost = rank;
    }
  }
  if (!lost) return;
  const Finding fall = blame_.describe_fall(*lost);
  blame_.fail_with(fall, ErrorCode::kPeerLost, concat(group_.describe(operation), ": ", fall.text));
}

void Surveys::explain_transfers() {
  of_peers_.number = 0;
  const Clock::duration idle_time =
      std::min(idle_time_of(of_peers_.statuses), group_.health().idle_time());
  group_.for_each_running([&](Operation& operation) {
    if (operation.call() != nullptr || !operation.stall) return;
    const std::vector<int> awaited = awaited_by(operation);
    if (!std::ranges::includes(of_peers_.ranks, awaited)) return;
    fail_if_never_matched(operation);
    record_finding(operation,
                   awaited.empty() ? find_any_sender(group_, of_peers_.statuses, of_peers_.ranks)
                                   : find_unmatched(group_, of_peers_.statuses, awaited),
                   of_peers_.started, idle_time);
  });
}

void Surveys::tick(Clock::time_point now) {
  const auto is_over = [&](const Survey& survey) {
    return survey.number != 0 && (now - survey.started > kSurveyTime || is_complete(survey));
  };
  if (is_over(of_group_)) answer_askers();
  if (is_over(of_peers_)) explain_transfers();
  open_for_askers();
  if (!next_peers_.empty()) open(of_peers_, std::exchange(next_peers_, {}));
}

Status Surveys::own_status() const {
  Status status{.hindrance = blame_.own_hindrance(),
                .idle_time = group_.health().idle_time(),
                .unreachable = group_.health().unreachable(),
                .is_closing = group_.is_closing()};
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

void Surveys::on_status(int from, WireReader& reader) {
  const auto number = reader.get<std::uint32_t>();
  Survey& survey = number == of_group_.number ? of_group_ : of_peers_;
  if (number == 0 || number != survey.number) return;
  survey.statuses[from] = Status::read(reader, group_.size());
  if (&survey == &of_group_ && is_complete(survey)) answer_askers();
}

void Surveys::on_finding(WireReader& reader) {
  const Clock::time_point time{Clock::duration(reader.get<Clock::rep>())};
  const Clock::duration idle_time(reader.get<Clock::rep>());
  if (asked_ && time >= *asked_) asked_.reset();
  for (const Lane lane : {Lane::kHost, Lane::kDevice}) {
    Finding finding = read_finding(reader, group_.size());
    Operation* operation = group_.running(lane);
    if (operation == nullptr || operation->call() == nullptr) continue;
    record_finding(*operation, std::move(finding), time, idle_time);
  }
}

void Surveys::on_note(Note kind, int from, WireReader& reader) {
  mute_.erase(from);
  if (kind == Note::kAsk) {
    next_askers_[from] = reader.get<Clock::rep>();
    open_for_askers();
  } else if (kind == Note::kProbe) {
    WireWriter answer = start_note(Note::kStatus);
    own_status().write(answer.put(reader.get<std::uint32_t>()));
    group_.send_note(from, answer);
  } else if (kind == Note::kStatus) {
    on_status(from, reader);
  } else if (kind == Note::kFinding) {
    on_finding(reader);
  }
}

}  // namespace accl::runtime
