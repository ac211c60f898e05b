// Scenarios of several streams, groups and graphs.

#include <utility>

#include "calls.h"

namespace accl::test {
namespace {

// Nothing but ACCL orders the calls among themselves.
SCENARIO(several_streams) {
  me.join();
  // A context has one legacy stream, on which one rank's call would wait behind another's.
  CUstream legacy = me.shares_context ? me.stream : nullptr;
  const std::array<CUstream, 4> streams{me.stream, me.new_stream(), legacy, CU_STREAM_PER_THREAD};
  std::vector<CheckedCall> calls;
  for (const Collective collective : kDataCollectives) {
    calls.emplace_back(me, CallShape{collective, 2003});
  }
  me.await_stream();
  for (std::size_t index = 0; CheckedCall& call : calls) {
    CUstream stream = streams[index++ % streams.size()];
    call.write_input(0, stream);
    call.enqueue(stream);
    call.fetch_output(stream);
  }
  me.comm->synchronize();
  for (CUstream stream : streams) cuda(cuStreamSynchronize(stream));
  for (const CheckedCall& call : calls) call.check(0);
}

// Large calls take two streams in turn, so that each may begin before the last has ended. The third
// reads what the second writes, and only ACCL orders the two.
SCENARIO(consecutive_calls) {
  me.join();
  constexpr std::size_t kCount = 270'001;
  const std::array streams{me.new_stream(), me.new_stream()};
  std::array calls{CheckedCall(me, {Collective::kAllReduce, kCount, 0, true}),
                   CheckedCall(me, {Collective::kAllGather, kCount / me.size}),
                   CheckedCall(me, {Collective::kReduceScatter, kCount / me.size}),
                   CheckedCall(me, {Collective::kAllReduce, 33}),
                   CheckedCall(me, {Collective::kAllReduce, kCount})};
  Array& twice = me.array(kCount);
  for (int round = 0; round < 2; ++round) {
    for (CheckedCall& call : calls) call.write_input(round, me.stream);
    me.await_stream();
    for (std::size_t i = 0; i < calls.size(); ++i) calls[i].enqueue(streams[i % 2]);
    me.comm->all_reduce(calls.back().output().all(), twice.all(), {ReduceOp::kMax},
                        {.stream = streams[calls.size() % 2]});
    // The last call's stream comes after all the calls.
    cuda(cuStreamSynchronize(streams[calls.size() % 2]));
    for (const CheckedCall& call : calls) call.fetch_output(me.stream);
    me.expect_values(twice, sums_of(me.size, round), "a call on the output of the last");
    for (const CheckedCall& call : calls) call.check(round);
  }
}

SCENARIO(several_groups) {
  me.join();
  for (int round = 0; round < 2; ++round) {
    // These attach themselves, at their first call.
    Communicator halves = *me.comm->split(2 * me.rank / me.size, -me.rank);
    Communicator alternate = *me.comm->split(me.rank % 2, me.rank);
    for (Communicator* group : {&halves, &*me.comm, &alternate, &halves}) {
      me.expect_sum(*group, 9001);
      me.comm->barrier();
    }
  }
  me.free_arrays();
  me.join();
  me.expect_sum(*me.comm, 9001);
}

// More than the 1,024 that the log between a kernel and its CPU holds.
SCENARIO(many_calls) {
  me.join();
  constexpr std::size_t kCalls = 1100;
  Array& data = me.array(kCalls, values_of(me.rank));
  for (std::size_t i = 0; i < kCalls; ++i) {
    me.comm->all_reduce(data.part(i, 1), data.part(i, 1), {}, me.options());
  }
  me.comm->synchronize();
  me.expect_values(data, sums_of(me.size), "many small calls");
}

// Ranks group the same small calls differently, and go round the rings of packets several times.
SCENARIO(fused_calls) {
  me.join();
  // A fifth group has small rings.
  std::vector<Communicator> earlier;
  for (int group = 0; group < 4; ++group) {
    earlier.push_back(*std::exchange(me.comm, std::nullopt));
    me.join();
  }
  std::vector<CheckedCall> calls;
  for (std::size_t index = 0; index < 70; ++index) {
    const Collective collective =
        index < 16 ? kDataCollectives[index % 8] : kDataCollectives[index % 3];
    calls.emplace_back(me, CallShape{collective, index * 37 % 700,
                                     static_cast<int>(index % me.size), index % 2 == 0, index % 5});
  }
  Array& again = me.array(calls.back().output().all().count);
  for (int round = 0; round < 3; ++round) {
    for (CheckedCall& call : calls) call.write_input(round, me.stream);
    const std::size_t together = std::array<std::size_t, 3>{70, 1, 9}[(me.rank + round) % 3];
    for (std::size_t first = 0; first < calls.size(); first += together) {
      me.comm->fuse([&] {
        const std::size_t end = std::min(first + together, calls.size());
        for (std::size_t index = first; index < end; ++index) calls[index].enqueue(me.stream);
        if (end != calls.size()) return;
        me.comm->all_reduce(calls.back().output().all(), again.all(), {ReduceOp::kMax},
                            me.options());
      });
    }
    for (const CheckedCall& call : calls) call.fetch_output(me.stream);
    me.comm->synchronize();
    me.expect_values(again, sums_of(me.size, round), "a fused call on the output of another");
    for (const CheckedCall& call : calls) call.check(round);
  }
}

SCENARIO(graphs) {
  me.join();
  // Many slices, so that copies out and in are branches of the graph.
  me.comm->set_rules({{Collective::kReduceScatter, true, 0, Rule::kNoLimit, "", {16384, 3}}});
  std::array captured{CheckedCall(me, {Collective::kAllReduce, 257}),
                      CheckedCall(me, {Collective::kReduceScatter, 33001}),
                      CheckedCall(me, {Collective::kAllToAll, 501})};
  std::array eager{CheckedCall(me, {Collective::kAllGather, 301})};
  constexpr std::size_t kCount = 40001;
  Array& sent = me.array(kCount);
  Array& received = me.array(kCount);
  const int previous = (me.rank + me.size - 1) % me.size;
  const std::array ring{Transfer{Transfer::Direction::kSend, sent.all(), (me.rank + 1) % me.size},
                        Transfer{Transfer::Direction::kReceive, received.all(), previous}};
  CUstream other = me.new_stream();
  me.await_stream();
  {
    const Graph graph(other, [&] {
      for (const CheckedCall& call : captured) call.enqueue(other);
      me.comm->transfer(ring, {.stream = other});
    });
    for (int round = 0; round < 3; ++round) {
      for (CheckedCall& call : captured) call.write_input(round, other);
      sent.write(values_of(me.rank, round), other);
      me.comm->barrier();
      graph.replay(other);
      for (const CheckedCall& call : captured) call.fetch_output(other);
      received.fetch(other);
      run_and_check(me, eager, round);
      cuda(cuStreamSynchronize(other));
      for (const CheckedCall& call : captured) call.check(round);
      received.expect_values(values_of(previous, round), "a replayed transfer");
    }
  }
  run_and_check(me, captured, 3);
}

}  // namespace
}  // namespace accl::test
