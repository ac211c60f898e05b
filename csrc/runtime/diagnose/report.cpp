// A report as text.

#include "runtime/diagnose/report.h"

#include <algorithm>
#include <iomanip>
#include <ranges>

#include "base/error.h"
#include "base/log.h"
#include "runtime/core/call_sites.h"
#include "runtime/diagnose/verdict.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kCallsAfterFailure = 4;
constexpr std::size_t kCallsOnRequest = 10;
constexpr std::size_t kMostIdleGroupsListed = 4;

std::string span_between(Ticks from, Ticks to) {
  const auto nanoseconds = static_cast<double>(nanoseconds_between(from, to));
  const auto in = [&](double unit, const char* name) {
    return concat(std::fixed, std::setprecision(1), nanoseconds / unit, name);
  };
  if (nanoseconds >= 1e9) return in(1e9, " s");
  return nanoseconds >= 1e6 ? in(1e6, " ms") : in(1e3, " us");
}

std::string describe_outcome(const RecordedCall& call, const GroupFacts& group, Ticks now) {
  if (call.state == CallState::kQueued) return "queued";
  const bool runs = call.state == CallState::kRunning;
  std::string text = concat(name_of_state(call.state), runs ? " for " : " after ",
                            span_between(call.began, runs ? now : call.ended));
  if (!call.is_transfer() && call.peer >= 0)
    text += concat(", waiting for rank ", group.global_ranks[call.peer]);
  return runs ? text : concat(text, ", ", span_between(call.ended, now), " ago");
}

std::string describe_contents(const RecordedCall& call) {
  if (call.bytes == 0) return {};
  return concat(" (", call.bytes, " bytes of ", name_of(call.signature.type),
                call.replayed ? ", replayed" : "", ")");
}

std::vector<int> sorted(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  return ranks;
}

std::string list_verdicts(const std::vector<GroupFacts>& groups) {
  std::string text;
  std::size_t idle = 0;
  for (const GroupFacts& group : groups) {
    if (group.closed || (group.verdict == kIdleVerdict && ++idle > kMostIdleGroupsListed)) continue;
    text += concat("  group \"", group.name, "\"");
    if (group.size != 0) {
      text += concat(", of ", describe_ranks(sorted(group.global_ranks)));
    }
    text += ":\n    ";
    for (const char letter : group.failure ? "failed: " + group.failure->text : group.verdict) {
      text += letter == '\n' ? "\n    " : std::string(1, letter);
    }
    text += '\n';
  }
  if (idle > kMostIdleGroupsListed) {
    text += concat("  and ", idle - kMostIdleGroupsListed, " more groups in which no rank waits\n");
  }
  return text;
}

}  // namespace

const GroupFacts* Report::group_of(const RecordedCall& call) const {
  const auto found = std::ranges::find(groups, call.group, &GroupFacts::serial);
  return found == groups.end() ? nullptr : &*found;
}

std::string Report::text() const {
  const bool failed = reason == "failure";
  // After a failure, the only process named is the one at fault.
  std::string text =
      concat("ACCL record of ", failed ? concat("rank ", rank) : describe_rank(rank, info), ":\n");
  if (!failed) text += list_verdicts(groups);

  // What is stuck matters more than what is queued behind it, or than what ended since.
  const std::size_t most = failed ? kCallsAfterFailure : kCallsOnRequest;
  std::vector<const RecordedCall*> shown;
  const auto take = [&](auto&& from, CallState state, std::size_t limit) {
    for (const RecordedCall& call : from) {
      if (call.state == state && shown.size() < limit) shown.push_back(&call);
    }
  };
  take(calls, CallState::kRunning, most / 2);
  take(calls, CallState::kQueued, std::min(most / 2, shown.size() + 2));
  for (const RecordedCall& call : std::views::reverse(calls)) {
    if (call.ended != 0 && shown.size() < most && group_of(call) != nullptr) shown.push_back(&call);
  }
  std::ranges::sort(shown);

  text += shown.empty() ? "  no operations so far\n" : "  last operations:\n";
  for (const RecordedCall* call : shown) {
    const GroupFacts& group = *group_of(*call);
    const std::string_view site = innermost_frames(text_of(call->site));
    text += concat("    ", call->describe(group.global_ranks), " in group \"", group.name, "\"",
                   describe_contents(*call), ": ", describe_outcome(*call, group, clock.now()),
                   site.empty() ? "" : ", at ", site, "\n");
  }
  if (failed) {
    const auto last = std::ranges::find(groups, failed_group, &GroupFacts::serial);
    text += concat("  verdict: ", last->failure->text, "\n");
  }
  if (!file.empty()) text += concat("  the whole record is in ", file, "\n");
  return printable(std::move(text));
}

}  // namespace accl::runtime
