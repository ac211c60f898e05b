// Recursive halving and doubling. With n members, a power of two, each phase takes log2(n) hops and
// sends n - 1 parts. Otherwise the first members pair up, and one of each pair stands for both: two
// more hops, and up to 2n more parts.

#include <algorithm>
#include <array>
#include <bit>

#include "collectives/flat.h"

namespace accl::collectives {
namespace {

// The power of two of members that take part in the halving are its seats.
class Seats {
 public:
  explicit Seats(const Team& team)
      : count_(static_cast<int>(std::bit_floor(static_cast<unsigned>(team.size())))),
        pairs_(team.size() - count_),
        me_(team.me) {}

  int count() const { return count_; }
  bool paired() const { return me_ < 2 * pairs_; }
  bool sits_out() const { return paired() && me_ % 2 == 1; }
  int partner() const { return me_ ^ 1; }
  int mine() const { return paired() ? me_ / 2 : me_ - pairs_; }
  // The member in a seat, which is also the first part that the seat stands for.
  int member(int seat) const { return seat + std::min(seat, pairs_); }

  // The parts of the aligned run of `width` seats that holds `seat`.
  template <typename T>
  std::span<T> run(std::span<T> parts, int seat, int width) const {
    const int first = member(seat / width * width);
    return parts.subspan(first, member((seat / width * width) + width) - first);
  }

 private:
  int count_;
  int pairs_;
  int me_;
};

// Joins neighbouring parts, so that they travel as one message. Parts that follow each other in the
// message do so in memory on every member, so both ends join alike.
std::vector<Region> joined(Parts parts) {
  std::vector<Region> runs;
  for (const Region& part : parts) {
    if (!runs.empty() && runs.back().runs_into(part)) {
      runs.back().extent.chunks += part.chunks();
    } else if (!part.empty()) {
      runs.push_back(part);
    }
  }
  return runs;
}

void send_parts(Builder& builder, int peer, Parts parts) {
  for (const Region& run : joined(parts)) builder.send(peer, run);
}

void receive_parts(Builder& builder, int peer, Parts parts) {
  for (const Region& run : joined(parts)) builder.receive(peer, run);
}

// Adds the peer's version of `held` to ours. The sums stay in scratch, where `held` then points.
void add_from(Builder& builder, int peer, std::span<Region> held, plan::Division division) {
  const std::vector<Region> ours = joined(held);
  for (Region& part : held) part = builder.scratch(part);
  const std::vector<Region> theirs = joined(held);
  for (std::size_t run = 0; run < ours.size(); ++run) {
    builder.receive(peer, theirs[run]);
    builder.reduce(std::array{ours[run], theirs[run]}, theirs[run], division);
  }
}

void halving_reduce_scatter(Builder& builder, const Team& team, Parts parts, const Region& result,
                            plan::Division division) {
  const Seats seats(team);
  if (seats.sits_out()) {
    send_parts(builder, team.ranks[seats.partner()], parts);
    builder.receive(team.ranks[seats.partner()], result);
    return;
  }
  std::vector<Region> sums(parts.begin(), parts.end());
  const std::span held(sums);
  if (seats.paired()) add_from(builder, team.ranks[seats.partner()], held, plan::Division::kNone);
  for (int width = seats.count() / 2; width >= 1; width /= 2) {
    const int other = seats.mine() ^ width;
    const int peer = team.ranks[seats.member(other)];
    send_parts(builder, peer, seats.run(held, other, width));
    add_from(builder, peer, seats.run(held, seats.mine(), width),
             width == 1 ? division : plan::Division::kNone);
  }
  if (seats.paired()) builder.send(team.ranks[seats.partner()], held[seats.partner()]);
  builder.copy(held[team.me], result);
}

void halving_all_gather(Builder& builder, const Team& team, Parts parts) {
  const Seats seats(team);
  if (seats.sits_out()) {
    builder.send(team.ranks[seats.partner()], parts[team.me]);
    receive_parts(builder, team.ranks[seats.partner()], parts.first(team.me));
    receive_parts(builder, team.ranks[seats.partner()], parts.subspan(team.me + 1));
    return;
  }
  if (seats.paired()) builder.receive(team.ranks[seats.partner()], parts[seats.partner()]);
  for (int width = 1; width < seats.count(); width *= 2) {
    const int other = seats.mine() ^ width;
    const int peer = team.ranks[seats.member(other)];
    send_parts(builder, peer, seats.run(parts, seats.mine(), width));
    receive_parts(builder, peer, seats.run(parts, other, width));
  }
  if (seats.paired()) {
    send_parts(builder, team.ranks[seats.partner()], parts.first(seats.partner()));
    send_parts(builder, team.ranks[seats.partner()], parts.subspan(seats.partner() + 1));
  }
}

FlatCost halving_cost(int members) {
  const auto count = static_cast<unsigned>(members);
  const double rounds = std::bit_width(count) - 1;
  if (std::has_single_bit(count)) {
    return {.hops = rounds, .messages = rounds, .volume = members - 1.0, .scratch = members - 1};
  }
  // The first seat is the busiest: it takes in its partner's parts, and its runs have most pairs.
  const auto seats = static_cast<int>(std::bit_floor(count));
  int received = members;
  for (int width = 1; width < seats; width *= 2)
    received += width + std::min(width, members - seats);
  return {
      .hops = rounds + 2, .messages = rounds + 2, .volume = 1.0 * received, .scratch = received};
}

}  // namespace

const Scatterer kHalving{halving_reduce_scatter, halving_all_gather, halving_cost};

}  // namespace accl::collectives
