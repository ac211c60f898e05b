// Recursive halving and doubling. With n members, each phase takes log2(n) hops, rounded up, and
// sends n - 1 parts.
//
// A member lists the parts starting from its own. Each round of halving hands the far half of what
// is left of that list to the member for whom it is the near half. Doubling does the reverse.

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"
#include "collectives/flat.h"

namespace accl::collectives {
namespace {

// Of the first `kept + handed` parts in a member's list. It keeps the odd one.
struct Round {
  int kept = 0;
  int handed = 0;
};

std::vector<Round> halving_rounds(int members) {
  std::vector<Round> rounds;
  for (int left = members; left > 1; left -= left / 2)
    rounds.push_back({left - (left / 2), left / 2});
  return rounds;
}

// A power of two of members pair off, so that a round has one peer. Any other number stand in a
// circle, where a round has a peer on each side.
class Positions {
 public:
  explicit Positions(const Team& team)
      : team_(team), pairs_off_(std::has_single_bit(static_cast<unsigned>(team.size()))) {}

  int ahead(int places) const { return team_.ranks[member(places)]; }
  int behind(int places) const { return team_.ranks[member(pairs_off_ ? places : -places)]; }

  // `count` parts of the list from `first` on. The second run has those past the team's end.
  template <typename T>
  std::array<std::span<T>, 2> runs(std::span<T> parts, int first, int count) const {
    const int start = pairs_off_ ? member(first) / count * count : member(first);
    const int before_end = std::min(count, team_.size() - start);
    return {parts.subspan(start, before_end), parts.first(count - before_end)};
  }

 private:
  int member(int places) const { return pairs_off_ ? team_.me ^ places : team_.after(places); }

  const Team& team_;
  bool pairs_off_;
};

// Joins the parts that follow each other both in the message and in memory.
std::vector<Region> joined(Parts parts) {
  std::vector<Region> regions;
  for (const Region& part : parts) {
    if (!regions.empty() && regions.back().runs_into(part)) {
      regions.back().extent.chunks += part.chunks();
    } else if (!part.empty()) {
      regions.push_back(part);
    }
  }
  return regions;
}

Region as_message(Parts run) {
  const std::vector<Region> blocks = joined(run);
  if (blocks.empty()) return {};
  Region message = blocks.front();
  for (const Region& block : std::span(blocks).subspan(1)) {
    require(advanced(message.place, message.extent.cells()) == block.place,
            "the parts of a message lie side by side");
    ++message.extent.blocks;
  }
  return message;
}

// Adds the peer's version of `held` to ours. The sums stay in scratch, where `held` then points.
void add_from(Builder& builder, int peer, std::span<Region> held) {
  const std::vector<Region> ours = joined(held);
  for (Region& part : held) part = builder.scratch(part);
  builder.receive(peer, as_message(held));
  const std::vector<Region> theirs = joined(held);
  for (std::size_t index = 0; index < ours.size(); ++index) {
    builder.reduce(std::array{ours[index], theirs[index]}, theirs[index], plan::Division::kNone);
  }
}

void halving_reduce_scatter(Builder& builder, const Team& team, Parts parts, const Region& result,
                            plan::Division division) {
  const Positions positions(team);
  std::vector<Region> sums(parts.begin(), parts.end());
  const std::span held(sums);
  for (const auto [kept, handed] : halving_rounds(team.size())) {
    for (const Parts run : positions.runs(held, kept, handed)) {
      builder.send(positions.ahead(kept), as_message(run));
    }
    if (kept == 1) break;
    for (const auto run : positions.runs(held, 0, handed))
      add_from(builder, positions.behind(kept), run);
    if (kept == handed) continue;
    // The odd part gains nothing, but moves along to lie beside the others in the next message.
    Region& odd = held[team.after(handed)];
    const Region moved = builder.scratch(odd);
    builder.copy(odd, moved);
    odd = moved;
  }
  const Region theirs = builder.scratch(held[team.me]);
  builder.receive(positions.behind(1), theirs);
  builder.reduce(std::array{held[team.me], theirs}, result, division);
}

void halving_all_gather(Builder& builder, const Team& team, Parts parts) {
  const Positions positions(team);
  std::vector<Round> rounds = halving_rounds(team.size());
  std::ranges::reverse(rounds);
  for (const auto [kept, handed] : rounds) {
    for (const Parts run : positions.runs(parts, 0, handed)) {
      builder.send(positions.behind(kept), as_message(run));
    }
    for (const Parts run : positions.runs(parts, kept, handed)) {
      builder.receive(positions.ahead(kept), as_message(run));
    }
  }
}

FlatCost halving_cost(int members) {
  FlatCost cost{.volume = members - 1.0};
  for (const Round& round : halving_rounds(members)) {
    ++cost.hops;
    cost.scratch += round.kept;
  }
  // The circle's end can cut each round's near half in two, but only one round's far half.
  cost.messages = cost.hops * (std::has_single_bit(static_cast<unsigned>(members)) ? 1 : 1.5);
  return cost;
}

}  // namespace

const Scatterer kHalving{halving_reduce_scatter, halving_all_gather, halving_cost};

}  // namespace accl::collectives
