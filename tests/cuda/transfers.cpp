// Scenarios of sends and receives.

#include <array>

#include "rank.h"

namespace accl::test {
namespace {

constexpr auto kSend = Transfer::Direction::kSend;
constexpr auto kReceive = Transfer::Direction::kReceive;

// More than a direction has in flight.
std::size_t count_of_many_pieces(const Rank& me) { return (std::size_t{9} << 20) / me.size; }

SCENARIO(transfers) {
  me.join();
  const int next = (me.rank + 1) % me.size;
  const int previous = (me.rank + me.size - 1) % me.size;
  for (const std::size_t count : {std::size_t{1}, std::size_t{40001}, count_of_many_pieces(me)}) {
    const Array& sent = me.array(count, values_of(me.rank));
    Array& received = me.array(count);
    me.comm->barrier();
    const std::array ring{Transfer{kSend, sent.all(), next},
                          Transfer{kReceive, received.all(), previous}};
    me.comm->transfer(ring, me.options()).wait();
    me.expect_values(received, values_of(previous), "a ring of transfers");
    me.free_arrays();
  }

  constexpr std::size_t kCount = 35003;
  std::vector<Transfer> batch;
  std::vector<Array*> received;
  for (int peer = 0; peer < me.size; ++peer) {
    batch.push_back({kSend, me.array(kCount, values_of(me.rank, peer)).all(), peer});
    batch.push_back({kReceive, received.emplace_back(&me.array(kCount))->all(), peer});
  }
  Array& relayed = me.array(kCount, values_of(me.rank));
  me.comm->barrier();
  me.comm->transfer(batch, me.options());
  if (me.rank != 0) me.comm->receive(relayed.all(), previous, 7, me.options());
  if (next != 0) me.comm->send(relayed.all(), next, 7, me.options());
  me.comm->synchronize();
  for (int peer = 0; peer < me.size; ++peer) {
    me.expect_values(*received[peer], values_of(peer, me.rank), "transfers between all ranks");
  }
  me.expect_values(relayed, values_of(0), "a chain of transfers");
}

// The group makes no CUDA collective until the end, as a pipeline's may not.
SCENARIO(only_transfers) {
  me.join_on_host();
  const int previous = (me.rank + me.size - 1) % me.size;
  for (int round = 0; round < 9; ++round) {
    if (round == 8) me.expect_sum(*me.comm, 5);
    const std::size_t count = round == 7 ? count_of_many_pieces(me) / 3 : 40001;
    Array& received = me.array(count);
    const Array& sent = me.array(count, values_of(me.rank, round));
    me.comm->barrier();
    const std::array ring{Transfer{kSend, sent.all(), (me.rank + 1) % me.size},
                          Transfer{kReceive, received.all(), previous}};
    me.comm->transfer(ring, me.options()).wait();
    me.expect_values(received, values_of(previous, round), "a transfer before any collective");
  }
}

// Rank 0 sends to ranks 1 and 2 in one batch, and then receives from both. Rank 2 takes part only
// once rank 1 is done.
SCENARIO(late_peer_of_a_batch) {
  me.join();
  const std::size_t count = count_of_many_pieces(me);
  for (const bool root_sends : {true, false}) {
    const bool sends = root_sends == (me.rank == 0);
    std::vector<Transfer> batch;
    std::vector<Array*> arrays;
    for (const int peer : me.rank == 0 ? std::vector{1, 2} : std::vector{0}) {
      arrays.push_back(sends ? &me.array(count, values_of(me.rank)) : &me.array(count));
      batch.push_back({sends ? kSend : kReceive, arrays.back()->all(), peer});
    }
    me.comm->barrier();
    char token = 0;
    if (me.rank == 2) me.comm->receive({&token, 1}, 1);
    me.comm->transfer(batch, me.options()).wait();
    if (me.rank == 1) me.comm->send({&token, 1}, 2);
    for (std::size_t i = 0; i < batch.size() && !sends; ++i) {
      me.expect_values(*arrays[i], values_of(batch[i].peer), "a batch with a late peer");
    }
    me.free_arrays();
  }
}

}  // namespace
}  // namespace accl::test
