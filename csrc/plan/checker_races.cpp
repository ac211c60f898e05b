#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "plan/checker_stages.h"

namespace accl::plan::checker {
namespace {

// A step's use of one chunk or cell, which lasts from some time after `after` until `until`.
struct Access {
  int location = 0;
  Ref ref;
  Piece piece;
  bool writes = false;
  Event event;
  Event after;
  Event until;
};

using Conflict = std::pair<const Access*, const Access*>;

Access span_of(const Subject& subject, const Ordering& ordering, Event event) {
  const Step& step = subject.step(event);
  Access access{.event = event, .after = {event.rank, event.step - 1}, .until = event};
  if (step.action == Action::kSend) access.until = ordering.partner(event);
  if (step.action == Action::kReceive) access.after = ordering.partner(event);
  // The copies of a batch run in any order, among themselves and beside its kernel.
  if (step.engine == Engine::kFromDevice || step.engine == Engine::kToDevice) {
    while (access.after.step >= 0 &&
           batch_of(subject.step(access.after).engine) == batch_of(step.engine)) {
      --access.after.step;
    }
  }
  return access;
}

std::vector<Access> list_accesses(const Subject& subject, const Ordering& ordering) {
  std::vector<Access> accesses;
  for (const Event event : ordering.schedule()) {
    const Step& step = subject.step(event);
    if (step.action == Action::kSignal || step.action == Action::kWait) continue;
    const std::span<const Ref> sources = subject.sources(event);
    // The executor leaves out a copy onto itself.
    if (step.action == Action::kCopy &&
        subject.location(event.rank, sources[0]) == subject.location(event.rank, step.target)) {
      continue;
    }
    Access access = span_of(subject, ordering, event);
    const Piece first = subject.first_piece(event);
    const auto add = [&](const Ref& ref, bool writes) {
      access.writes = writes;
      const int location = subject.location(event.rank, ref);
      for (int chunk = 0; chunk < step.extent.cells(); ++chunk) {
        access.location = location + chunk;
        access.ref = advanced(ref, chunk);
        access.piece = first.after(chunk % step.extent.chunks);
        accesses.push_back(access);
      }
    };
    for (const Ref& source : sources) add(source, false);
    if (step.action != Action::kSend) add(step.target, true);
  }
  return accesses;
}

bool ends_first_on_its_rank(const Access& one, const Access& other) {
  return one.until.rank == other.after.rank && one.until.step <= other.after.step;
}

// A short slice skips steps, and loses the order that they gave. So conflicts are grouped by the
// least that a slice must hold for both accesses to happen: their flows, up to their chunks.
using Conflicts = std::map<std::pair<Piece, Piece>, std::vector<Conflict>>;

// Only an all_to_all's flows differ in size. In other calls the first stands for them all.
Piece as_sized(const Subject& subject, const Piece& piece) {
  return {subject.shape().collective == Collective::kAllToAll ? piece.flow : 0, piece.chunk};
}

void note_conflict(const Subject& subject, const Access& one, const Access& other,
                   Conflicts& conflicts) {
  if (one.event == other.event) {
    if (one.piece == other.piece) return;
    subject.reject(one.event, "has a source and a target that overlap at ", describe(one.ref));
  }
  if (ends_first_on_its_rank(one, other) || ends_first_on_its_rank(other, one)) return;
  const auto [low, high] =
      std::minmax({as_sized(subject, one.piece), as_sized(subject, other.piece)});
  conflicts[{low.flow == high.flow ? high : low, high}].emplace_back(&one, &other);
}

}  // namespace

void check_races(const Subject& subject, const Ordering& ordering) {
  const std::vector<Access> accesses = list_accesses(subject, ordering);
  // Each location's accesses are chained through their indices, latest first.
  std::vector<int> latest(subject.location_count(), -1);
  std::vector<int> previous;
  Conflicts conflicts;
  for (const Access& access : accesses) {
    for (int index = latest[access.location]; index >= 0; index = previous[index]) {
      const Access& earlier = accesses[index];
      if (access.writes || earlier.writes) note_conflict(subject, access, earlier, conflicts);
    }
    previous.push_back(std::exchange(latest[access.location], static_cast<int>(previous.size())));
  }

  for (const auto& [least, pairs] : conflicts) {
    const Clocks clocks = ordering.clocks([&subject, &held = least](const Piece& carried) {
      const Piece piece = as_sized(subject, carried);
      const auto implies = [&](const Piece& end) {
        return piece.flow == end.flow && piece.chunk <= end.chunk;
      };
      return implies(held.first) || implies(held.second);
    });
    for (const auto& [one, other] : pairs) {
      if (!clocks.follows(one->after, other->until) && !clocks.follows(other->after, one->until)) {
        subject.reject(one->event, "races with ", subject.name(other->event), " on ",
                       describe(one->ref));
      }
    }
  }
}

}  // namespace accl::plan::checker
