#include "runtime/monitor/standing.h"

#include <algorithm>
#include <iomanip>
#include <utility>
#include <vector>

#include "runtime/endpoint.h"
#include "runtime/group.h"
#include "runtime/monitor/journal.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kMostStandingText = 500;
constexpr std::size_t kMostFindings = 8;

using Standings = std::map<int, Standing>;

// Ranks of which the same is to be said, in the order in which it was first said.
class Findings {
 public:
  explicit Findings(const Group& group) : group_(group) {}

  void add(int rank, const std::string& what) {
    const auto found = std::ranges::find(all_, what, &Finding::first);
    (found != all_.end() ? *found : all_.emplace_back(what, 0)).second.push_back(rank);
  }

  std::string text() const {
    std::string text;
    for (const auto& [what, ranks] : std::span(all_).first(std::min(all_.size(), kMostFindings))) {
      text +=
          concat(text.empty() ? "" : "\n",
                 ranks.size() == 1 ? group_.describe(ranks[0]) : describe_ranks(ranks), ": ", what);
    }
    if (all_.size() > kMostFindings) text += concat("\nand ", all_.size() - kMostFindings, " more");
    return text;
  }

 private:
  using Finding = std::pair<std::string, std::vector<int>>;

  const Group& group_;
  std::vector<Finding> all_;
};

const Standing::Place& place_in(const Standing& standing, Lane lane) {
  return standing.lanes[static_cast<std::size_t>(lane)];
}

std::string describe_place(const Standing::Place& place, Lane lane) {
  return place.number == 0 ? "none" : describe_call(place.signature, lane, place.number);
}

// What keeps a rank from the call that others wait in.
std::string describe_occupation(const Standing& standing) {
  for (const Lane lane : {Lane::kHost, Lane::kDevice}) {
    const Standing::Place& place = place_in(standing, lane);
    if (place.age_ns >= 0) return concat("still in ", describe_place(place, lane));
  }
  if (!standing.transfer.empty()) return concat("now in ", standing.transfer);
  if (!standing.elsewhere.empty()) return concat("now in ", standing.elsewhere);
  if (place_in(standing, Lane::kDevice).queued != 0) {
    return "its stream has not reached the CUDA calls that it has enqueued";
  }
  return "now in no call";
}

// The newest collective that any rank waits in, or null.
const Standing::Place* find_front(const Standings& standings, Lane lane) {
  const Standing::Place* front = nullptr;
  for (const auto& [rank, standing] : standings) {
    const Standing::Place& place = place_in(standing, lane);
    if (place.age_ns < 0) continue;
    if (front == nullptr ||
        std::pair(place.number, place.age_ns) > std::pair(front->number, front->age_ns)) {
      front = &place;
    }
  }
  return front;
}

void find_behind(const Standings& standings, Findings& findings) {
  std::vector<bool> named(standings.empty() ? 0 : standings.rbegin()->first + 1);
  for (const Lane lane : {Lane::kHost, Lane::kDevice}) {
    const Standing::Place* front = find_front(standings, lane);
    for (const auto& [rank, standing] : standings) {
      const Standing::Place& place = place_in(standing, lane);
      if (front == nullptr || place.number >= front->number || !standing.error.empty()) continue;
      findings.add(rank, concat("behind, has not begun ", describe_place(*front, lane), " (last: ",
                                describe_place(place, lane), "); ", describe_occupation(standing)));
      named[rank] = true;
    }
  }
  for (const auto& [rank, standing] : standings) {
    const auto peer = standings.find(standing.transfer_peer);
    if (peer == standings.end() || named[peer->first] || !peer->second.transfer.empty()) continue;
    findings.add(peer->first, concat("behind, has posted no send or receive; ",
                                     describe_occupation(peer->second)));
    named[peer->first] = true;
  }
}

void find_waiting(const Standings& standings, Findings& findings) {
  for (const Lane lane : {Lane::kHost, Lane::kDevice}) {
    const Standing::Place* front = find_front(standings, lane);
    for (const auto& [rank, standing] : standings) {
      const Standing::Place& place = place_in(standing, lane);
      if (place.age_ns < 0 || place.number != front->number) continue;
      findings.add(rank,
                   concat("waiting in ", describe_place(place, lane), " for up to ", std::fixed,
                          std::setprecision(1), static_cast<double>(front->age_ns) * 1e-9, " s"));
    }
  }
  for (const auto& [rank, standing] : standings) {
    if (!standing.transfer.empty()) findings.add(rank, concat("waiting in ", standing.transfer));
  }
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

}  // namespace

Standing Standing::of(Group& group) {
  Standing standing;
  for (const Lane lane : {Lane::kHost, Lane::kDevice}) {
    const LaneHistory& history = group.history(lane);
    standing.lanes[static_cast<std::size_t>(lane)] = {history.number, history.signature};
  }
  const std::vector<RecordedCall> calls = group.journal().unfinished();
  for (const RecordedCall& call : calls) {
    Place& place = standing.lanes[static_cast<std::size_t>(call.lane)];
    if (call.state == CallState::kQueued) {
      ++place.queued;
    } else if (!call.is_transfer()) {
      place.age_ns = nanoseconds_between(call.began, read_ticks());
    }
  }
  if (const RecordedCall* transfer = oldest_of(calls, true)) {
    standing.transfer = transfer->describe();
    standing.transfer_peer = transfer->peer;
  }
  Ticks earliest = ~Ticks{0};
  for (const auto& other : group.endpoint().groups()) {
    if (other.get() == &group) continue;
    const std::vector<RecordedCall> theirs = other->journal().unfinished();
    const RecordedCall* call = oldest_of(theirs, false);
    if (call == nullptr || call->began > earliest) continue;
    earliest = call->began;
    standing.elsewhere = other->place(call->describe()).substr(0, kMostStandingText);
  }
  standing.error = group.journal().error().substr(0, kMostStandingText);
  return standing;
}

Standing Standing::read(WireReader& reader) {
  Standing standing{reader.get<std::array<Place, kLaneCount>>(), reader.get_text(),
                    reader.get<std::int32_t>(), reader.get_text(), reader.get_text()};
  for (const Place& place : standing.lanes) {
    if (static_cast<int>(place.signature.collective) >= kCollectiveCount) {
      fail(ErrorCode::kMismatch, "a peer named an unknown collective");
    }
  }
  return standing;
}

void Standing::write(WireWriter& writer) const {
  writer.put(lanes).put_text(transfer).put(transfer_peer).put_text(elsewhere).put_text(error);
}

std::string judge_standings(const Group& group, const Standings& standings) {
  Findings findings(group);
  for (int rank = 0; rank < group.size(); ++rank) {
    if (standings.contains(rank)) continue;
    findings.add(rank, group.has_departed(rank) ? group.departures().at(rank).what()
                                                : "gave no answer (frozen or cut off)");
  }
  for (const auto& [rank, standing] : standings) {
    if (!standing.error.empty()) findings.add(rank, concat("failed with: ", standing.error));
  }
  find_behind(standings, findings);
  const bool has_culprit = !findings.text().empty();
  find_waiting(standings, findings);
  if (has_culprit) return findings.text();
  // Ranks that wait for each other's sends are stuck, though none is behind.
  if (!findings.text().empty()) return concat("no rank is behind\n", findings.text());
  const auto is_ahead = [&](const auto& entry) {
    return std::ranges::any_of(entry.second.lanes, [](const Standing::Place& place) {
      return place.age_ns == Standing::kJustBegun;
    });
  };
  return std::string(std::ranges::any_of(standings, is_ahead)
                         ? "no rank is behind: calls are moving"
                         : kIdleVerdict);
}

}  // namespace accl::runtime
