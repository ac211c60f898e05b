// The part of the verdict that a dump prints.

#include <algorithm>
#include <iomanip>
#include <utility>
#include <vector>

#include "runtime/diagnose/verdict.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kMostFindings = 8;

// Ranks of which the same is to be said, in the order in which it was first said.
class Findings {
 public:
  explicit Findings(const Membership& members) : members_(members) {}

  void add(int rank, const std::string& what) {
    const auto found = std::ranges::find(all_, what, &Finding::first);
    (found != all_.end() ? *found : all_.emplace_back(what, 0)).second.push_back(rank);
  }

  std::string text() const {
    std::string text;
    for (const auto& [what, ranks] : std::span(all_).first(std::min(all_.size(), kMostFindings))) {
      text += concat(text.empty() ? "" : "\n",
                     ranks.size() == 1 ? members_.describe(ranks[0]) : members_.name(ranks), ": ",
                     what);
    }
    if (all_.size() > kMostFindings) text += concat("\nand ", all_.size() - kMostFindings, " more");
    return text;
  }

 private:
  using Finding = std::pair<std::string, std::vector<int>>;

  const Membership& members_;
  std::vector<Finding> all_;
};

std::string describe_last(const CallStatus& place, MemoryType memory) {
  return place.number == 0 ? "none" : describe_call(place.signature, memory, place.number);
}

// What keeps a rank from the call that others wait in.
std::string describe_occupation(const RankStatus& status) {
  for (const MemoryType memory : {MemoryType::kHost, MemoryType::kDevice}) {
    const CallStatus& place = in(status, memory);
    if (place.age_ns >= 0) return concat("still in ", describe_last(place, memory));
  }
  if (!status.transfer.empty()) return concat("now in ", status.transfer);
  if (!status.elsewhere.empty()) return concat("now in ", status.elsewhere);
  if (in(status, MemoryType::kDevice).queued != 0) {
    return "its stream has not reached the CUDA calls that it has enqueued";
  }
  return status.main_thread.empty() ? "now in no call" : "now in no call, at " + status.main_thread;
}

// The newest collective that any rank waits in, or null.
const CallStatus* find_front(const Statuses& statuses, MemoryType memory) {
  const CallStatus* front = nullptr;
  for (const auto& [rank, status] : statuses) {
    const CallStatus& place = in(status, memory);
    if (place.age_ns < 0) continue;
    if (front == nullptr ||
        std::pair(place.number, place.age_ns) > std::pair(front->number, front->age_ns)) {
      front = &place;
    }
  }
  return front;
}

void find_behind(const Statuses& statuses, Findings& findings) {
  std::vector<bool> named(statuses.empty() ? 0 : statuses.rbegin()->first + 1);
  for (const MemoryType memory : {MemoryType::kHost, MemoryType::kDevice}) {
    const CallStatus* front = find_front(statuses, memory);
    for (const auto& [rank, status] : statuses) {
      const CallStatus& place = in(status, memory);
      if (front == nullptr || place.number >= front->number) continue;
      findings.add(rank, concat("behind, has not begun ", describe_last(*front, memory), " (last: ",
                                describe_last(place, memory), "); ", describe_occupation(status)));
      named[rank] = true;
    }
  }
  for (const auto& [rank, status] : statuses) {
    const auto peer = statuses.find(status.transfer_peer);
    if (peer == statuses.end() || named[peer->first] || !peer->second.transfer.empty()) continue;
    findings.add(peer->first, concat("behind, has posted no send or receive; ",
                                     describe_occupation(peer->second)));
    named[peer->first] = true;
  }
}

void find_waiting(const Statuses& statuses, Findings& findings) {
  for (const MemoryType memory : {MemoryType::kHost, MemoryType::kDevice}) {
    const CallStatus* front = find_front(statuses, memory);
    for (const auto& [rank, status] : statuses) {
      const CallStatus& place = in(status, memory);
      if (place.age_ns < 0 || place.number != front->number) continue;
      findings.add(rank,
                   concat("waiting in ", describe_last(place, memory), " for up to ", std::fixed,
                          std::setprecision(1), static_cast<double>(front->age_ns) * 1e-9, " s"));
    }
  }
  for (const auto& [rank, status] : statuses) {
    if (!status.transfer.empty()) findings.add(rank, concat("waiting in ", status.transfer));
  }
}

}  // namespace

std::string describe_statuses(const Membership& members, const Statuses& statuses) {
  Findings findings(members);
  for (int rank = 0; rank < members.size(); ++rank) {
    if (statuses.contains(rank)) continue;
    findings.add(rank, members.has_departed(rank) ? members.departures().at(rank).what()
                                                  : "gave no answer (frozen or cut off)");
  }
  find_behind(statuses, findings);
  const bool has_culprit = !findings.text().empty();
  find_waiting(statuses, findings);
  if (has_culprit) return findings.text();
  // Ranks that wait for each other's sends are stuck, though none is behind.
  if (!findings.text().empty()) return concat("no rank is behind\n", findings.text());
  const auto is_ahead = [&](const auto& entry) {
    return std::ranges::any_of(entry.second.by_memory, [](const CallStatus& place) {
      return place.age_ns == CallStatus::kJustBegun;
    });
  };
  return std::string(std::ranges::any_of(statuses, is_ahead) ? "no rank is behind: calls are moving"
                                                             : kIdleVerdict);
}

}  // namespace accl::runtime
