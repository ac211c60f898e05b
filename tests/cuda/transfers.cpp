// Scenarios of sends and receives.

#include <array>
#include <chrono>
#include <random>
#include <thread>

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

// Each rank sends the next more than a mailbox holds. Its two sides group the same messages into
// other batches, on several streams, so that kernels and the CPU take turns at both ends.
SCENARIO(small_transfers_in_any_batches) {
  me.join_on_host();
  constexpr int kMessages = 90;
  const int next = (me.rank + 1) % me.size;
  const int previous = (me.rank + me.size - 1) % me.size;
  std::mt19937 shared(7);  // NOLINT(bugprone-random-generator-seed)
  std::array<std::vector<Transfer>, 2> transfers;
  std::vector<Array*> received;
  for (int message = 0; message < kMessages; ++message) {
    const std::array<std::size_t, 6> counts{0, 1, 300, shared() % 9000, 32768, 32769};
    const std::size_t count = counts[shared() % (message % 4 == 0 ? 6 : 4)];
    const std::size_t misalignment = message % 7 == 0 ? 4 : 0;
    transfers[0].push_back(
        {kSend, me.array(count, values_of(me.rank, message), misalignment).all(), next});
    transfers[1].push_back({kReceive, received.emplace_back(&me.array(count))->all(), previous});
  }
  const std::array<std::array<CUstream, 2>, 2> streams{
      {{me.new_stream(), me.new_stream()}, {me.new_stream(), me.new_stream()}}};
  me.await_stream();
  me.comm->barrier();
  std::mt19937 own(me.rank);
  std::array<std::size_t, 2> done{};
  while (done[0] + done[1] < std::size_t{2} * kMessages) {
    const std::size_t way = done[0] <= done[1] ? 0 : 1;
    const std::size_t wanted = own() % 12 == 0 ? 30 : 1 + (own() % 3);
    const auto batch = std::span(transfers[way]).subspan(done[way]);
    const std::size_t count = std::min(wanted, batch.size());
    me.comm->transfer(batch.first(count), {.stream = streams[way][own() % 4 == 0 ? 1 : 0]});
    done[way] += count;
  }
  me.comm->synchronize();
  for (int message = 0; message < kMessages; ++message) {
    me.expect_values(*received[message], values_of(previous, message), text("message ", message));
  }
}

// The receivers are late, so the senders fill their mailboxes and wait.
SCENARIO(full_mailbox) {
  me.join_on_host();
  constexpr std::size_t kCount = 30011;
  constexpr int kMessages = 12;
  const bool sends = me.rank % 2 == 0;
  const int peer = me.rank ^ 1;
  std::vector<Transfer> transfers;
  std::vector<Array*> arrays;
  for (int message = 0; message < kMessages; ++message) {
    arrays.push_back(&me.array(kCount, values_of(me.rank, message)));
    transfers.push_back({sends ? kSend : kReceive, arrays.back()->all(), peer});
  }
  for (const bool in_one_batch : {false, true}) {
    for (Array* array : arrays) {
      if (!sends) array->write(values_of(me.rank), me.stream);
    }
    me.await_stream();
    me.comm->barrier();
    if (peer == me.size) continue;
    if (!sends) std::this_thread::sleep_for(std::chrono::milliseconds(500));
    if (sends && in_one_batch) me.comm->transfer(transfers, me.options());
    for (const Transfer& transfer : transfers) {
      if (!sends || !in_one_batch) me.comm->transfer({&transfer, 1}, me.options());
    }
    me.comm->synchronize();
    for (int message = 0; message < kMessages && !sends; ++message) {
      me.expect_values(*arrays[message], values_of(peer, message), text("message ", message));
    }
  }
}

// Replays take their place among other transfers, whether or not the peer has a graph too.
SCENARIO(small_transfers_in_graphs) {
  me.join_on_host();
  constexpr std::size_t kCount = 20001;
  const int previous = (me.rank + me.size - 1) % me.size;
  Array& sent = me.array(kCount);
  Array& received = me.array(kCount);
  const std::array ring{Transfer{kSend, sent.all(), (me.rank + 1) % me.size},
                        Transfer{kReceive, received.all(), previous}};
  const auto enqueue = [&] { me.comm->transfer(ring, me.options()); };
  std::optional<Graph> graph;
  for (int round = 0; round < 12; ++round) {
    if (round == 2) graph.emplace(me.stream, enqueue);
    if (round == 10) graph.reset();
    sent.write(values_of(me.rank, round), me.stream);
    me.await_stream();
    me.comm->barrier();
    if (graph && (round + me.rank) % 3 != 0) {
      graph->replay(me.stream);
    } else {
      enqueue();
    }
    me.expect_values(received, values_of(previous, round), text("round ", round));
  }
  me.comm->synchronize();
}

// Rank 0 has closed the group before rank 1's first receive begins, and its second waits for that.
SCENARIO(receives_after_the_sender_has_left) {
  me.join();  // Loading the kernels would wait for the gate.
  constexpr std::size_t kCount = 20001;
  const std::array arrays{&me.array(kCount, values_of(me.rank, 0)),
                          &me.array(kCount, values_of(me.rank, 1))};
  CUstream other = me.new_stream();
  me.await_stream();
  me.comm->barrier();
  if (me.rank == 0) {
    for (const Array* array : arrays) me.comm->send(array->all(), 1, 0, me.options());
    me.comm->close();
    return me.comm.reset();
  }
  const Gate gate(me.stream);
  me.comm->receive(arrays[0]->all(), 0, 0, me.options());
  me.comm->receive(arrays[1]->all(), 0, 0, {.stream = other});
  std::this_thread::sleep_for(std::chrono::seconds(1));
  gate.open();
  me.comm->synchronize();
  for (const int message : {0, 1})
    me.expect_values(*arrays[message], values_of(0, message),
                     "a message from a rank that has left");
  me.comm.reset();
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
