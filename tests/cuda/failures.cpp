// Scenarios in which the last rank is at fault.

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>
#include <utility>

#include "calls.h"

namespace accl::test {
namespace {

using namespace std::chrono_literals;

// Too many for packets, unless the test asks for those.
const std::size_t kElements = std::getenv("TEST_PACKETS") != nullptr ? 1011 : 33011;

bool is_culprit(const Rank& me) { return me.rank == me.size - 1; }

void expect_blame(const Rank& me, ErrorCode code, const std::function<void()>& action) {
  const Error error = expect_error(code, text("rank ", me.size - 1), action);
  expect(std::ranges::equal(error.ranks(), std::array{me.size - 1}),
         "the wrong ranks are at fault in: ", error.what());
}

// No rank is left in a call of the set-up when the next one fails.
Buffer prepare_failure(Rank& me) {
  me.join();
  me.expect_sum(*me.comm, kElements);
  const Buffer data = me.array(kElements, values_of(me.rank)).all();
  me.await_stream();
  me.comm->barrier();
  if (is_culprit(me)) std::this_thread::sleep_for(200ms);
  return data;
}

bool stays_blocked(const Rank& me) {
  std::this_thread::sleep_for(300ms);
  return cuStreamQuery(me.stream) == CUDA_ERROR_NOT_READY;
}

void await_failure(const Rank& me) {
  while (!me.comm->failed()) std::this_thread::sleep_for(10ms);
}

// A second group, for barriers once the first has failed.
Communicator join_bystanders(Rank& me) {
  me.join_on_host();
  return *std::exchange(me.comm, std::nullopt);
}

// Closing the failed group releases the stream, so the new one can use it.
void expect_recovery(Rank& me) {
  me.join();
  me.expect_sum(*me.comm, kElements);
}

// It dies with calls on its stream, and never makes the others' last.
SCENARIO(killed_rank) {
  const Buffer data = prepare_failure(me);
  const auto enqueue = [&] { return me.comm->all_reduce(data, data, {}, me.options()); };
  if (is_culprit(me)) {
    const Work first = enqueue();
    for (int call = 0; call < 4; ++call) enqueue();
    first.wait();
    (void)std::raise(SIGKILL);
  }
  expect_blame(me, ErrorCode::kPeerLost, [&] {
    for (int call = 0; call < 6; ++call) enqueue();
    me.comm->synchronize();
  });
  expect(stays_blocked(me), "the stream has run past a failed call");
  me.comm = me.comm->shrink();
  expect(me.comm->size() == me.size - 1, "the shrunk group has ", me.comm->size(), " ranks");
  me.expect_sum(*me.comm, kElements);
}

SCENARIO(killed_sender) {
  const Buffer data = prepare_failure(me);
  if (is_culprit(me)) (void)std::raise(SIGKILL);
  expect_blame(me, ErrorCode::kPeerLost,
               [&] { me.comm->receive(data, me.size - 1, 0, me.options()).wait(); });
}

// The culprit exits as soon as its stream is done, and does not close the group. That fails no
// transfer whose data has gone through.
void exchange_and_exit(Rank& me, bool is_in_large_batch) {
  constexpr std::size_t kCount = 30000;
  me.join_on_host();
  const int peer = me.size - 1 - me.rank;
  std::vector<Transfer> transfers{
      {Transfer::Direction::kSend, me.array(kCount, values_of(me.rank)).all(), peer}};
  const Array& large = me.array(4 * kCount);
  Array& received = me.array(kCount);
  transfers.push_back({Transfer::Direction::kReceive, received.all(), peer});
  if (is_in_large_batch && !is_culprit(me)) {
    transfers.push_back({Transfer::Direction::kSend, large.part(0, 2 * kCount), me.rank});
    transfers.push_back(
        {Transfer::Direction::kReceive, large.part(2 * kCount, 2 * kCount), me.rank});
  }
  me.await_stream();
  me.comm->barrier();
  // The wait lets the culprit's CPU doze off.
  if (!is_culprit(me)) std::this_thread::sleep_for(700ms);
  const Work work = me.comm->transfer(transfers, me.options());
  me.expect_values(received, values_of(peer), "a last exchange");
  if (is_culprit(me)) std::_Exit(0);
  work.wait();
  me.comm.reset();
}

SCENARIO(exit_after_a_transfer) { exchange_and_exit(me, false); }
SCENARIO(exit_before_a_large_batch_ends) { exchange_and_exit(me, true); }

// The others send it more than a mailbox holds.
SCENARIO(killed_receiver) {
  const Buffer data = prepare_failure(me);
  if (is_culprit(me)) (void)std::raise(SIGKILL);
  expect_blame(me, ErrorCode::kPeerLost, [&] {
    for (int call = 0; call < 200; ++call) me.comm->send(data, me.size - 1, 0, me.options());
    me.comm->synchronize();
  });
}

// Rank 0 gets less than it expects. Its next send must not pass the garbage on to rank 1.
SCENARIO(mismatched_transfer) {
  Communicator bystanders = join_bystanders(me);
  Buffer data = prepare_failure(me);
  Array& relayed = me.array(kElements, values_of(me.rank));
  me.await_stream();
  bystanders.barrier();
  if (is_culprit(me)) {
    data.count -= 2;
    me.comm->send(data, 0, 0, me.options());
  } else if (me.rank == 1) {
    me.comm->receive(relayed.all(), 0, 0, me.options());
  } else if (me.rank == 0) {
    me.comm->receive(relayed.all(), me.size - 1, 0, me.options());
    me.comm->send(relayed.all(), 1, 0, me.options());
  }
  await_failure(me);
  expect_error(ErrorCode::kMismatch, text("sent ", kElements - 2), [&] { me.comm->synchronize(); });
  if (me.rank == 0) {
    expect(stays_blocked(me), "the stream has run past a failed receive");
    me.comm->abort();
    me.await_stream();
  }
  bystanders.barrier();
  if (me.rank == 1) expect(stays_blocked(me), "the stream has run past a failed receive");
  me.comm->abort();
  me.expect_values(relayed, values_of(me.rank), "a failed receive's buffer");
  expect_recovery(me);
}

// A kernel that gives up waiting for packets leaves its input as it was.
SCENARIO(aborted_sum_in_place) {
  Communicator bystanders = join_bystanders(me);
  prepare_failure(me);
  Array& data = me.array(kElements, values_of(me.rank));
  if (!is_culprit(me)) me.comm->all_reduce(data.all(), data.all(), {}, me.options());
  std::this_thread::sleep_for(200ms);
  bystanders.barrier();
  me.comm->abort();
  me.expect_values(data, values_of(me.rank), "an aborted all_reduce");
}

SCENARIO(aborted_call) {
  const Buffer data = prepare_failure(me);
  if (is_culprit(me)) {
    me.comm->abort("the test says so");
  } else {
    expect_blame(me, ErrorCode::kAborted,
                 [&] { me.comm->all_reduce(data, data, {}, me.options()).wait(); });
  }
  expect_recovery(me);
}

SCENARIO(absent_rank) {
  const Buffer data = prepare_failure(me);
  if (is_culprit(me)) {
    while (!me.comm->error()) std::this_thread::sleep_for(10ms);
  } else {
    expect_blame(me, ErrorCode::kTimeout, [&] {
      me.comm->all_reduce(data, data, {}, {.stream = me.stream, .timeout = 500ms}).wait();
    });
  }
  expect_recovery(me);
}

SCENARIO(mismatched_counts) {
  Buffer data = prepare_failure(me);
  if (is_culprit(me)) data.count -= 2;
  expect_blame(me, ErrorCode::kMismatch,
               [&] { me.comm->all_reduce(data, data, {}, me.options()).wait(); });
  expect_recovery(me);
}

// Rank 0 has no room for 100 rows either, but is not to blame.
SCENARIO(counts_that_do_not_fit) {
  struct Case {
    std::int32_t to_first;  // From the culprit.
    std::size_t output_rows;
    std::string words;
  };
  const auto size = static_cast<std::size_t>(me.size);
  for (const Case& bad :
       {Case{-1, size, "a count is negative"},
        Case{100, size, text(size + 99, " rows are to be sent, but the input has ", size)},
        Case{1, size - 1, text(size, " rows are to be received, but the output has ", size - 1)}}) {
    me.join();
    const Values counts = [&](std::size_t to) {
      return is_culprit(me) && to == 0 ? bad.to_first : 1;
    };
    const Counted input{me.array(size).all(), me.array(size, counts).all()};
    const Counted output{me.array(is_culprit(me) ? bad.output_rows : size).all(),
                         me.array(size).all()};
    me.await_stream();
    me.comm->barrier();
    if (is_culprit(me)) std::this_thread::sleep_for(200ms);
    const Error error = expect_error(ErrorCode::kInvalidArgument, bad.words, [&] {
      me.comm->all_to_all_counted(input, output, 1, me.options()).wait();
    });
    expect(std::ranges::equal(error.ranks(), std::array{me.size - 1}), error.what());
    expect(stays_blocked(me), "the stream has run past a failed call");
    me.comm->abort();
    me.await_stream();
  }
  expect_recovery(me);
}

SCENARIO(aborted_replay) {
  const Buffer data = prepare_failure(me);
  const Graph graph(me.stream, [&] { me.comm->all_reduce(data, data, {}, me.options()); });
  if (is_culprit(me)) {
    std::this_thread::sleep_for(200ms);
    me.comm->abort("the test says so");
    return;
  }
  graph.replay(me.stream);
  await_failure(me);
  expect(stays_blocked(me), "the stream has run past a failed replay");
  expect_blame(me, ErrorCode::kAborted, [&] { me.comm->synchronize(); });
}

SCENARIO(unseen_error) {
  Communicator bystanders = join_bystanders(me);
  const Buffer data = prepare_failure(me);
  if (!is_culprit(me)) me.comm->all_reduce(data, data, {}, me.options());
  bystanders.barrier();
  if (is_culprit(me)) {
    me.comm->abort("the test says so");
  } else {
    await_failure(me);
    expect(stays_blocked(me), "the stream has run past a failed call");
    expect_blame(me, ErrorCode::kAborted, [&] { me.comm->close(); });
    me.await_stream();
  }
  expect_recovery(me);
}

// The first ranks have no link to the culprit on a mesh. Those between give up and run on, and must
// not pass on to them what they never received. The culprit either never calls, or aborts at once,
// when its kernel may be anywhere.
SCENARIO(failure_beyond_a_neighbour) {
  using enum Collective;
  Communicator bystanders = join_bystanders(me);
  const bool is_far = me.rank < (me.size - 1) / 2;
  for (const auto& [collective, culprit_calls] : {std::pair{kAllReduce, false},
                                                  {kBroadcast, false},
                                                  {kAllGather, true},
                                                  {kAllReduce, true}}) {
    me.join();
    CheckedCall call(me, {collective, kElements, me.size - 1});
    call.write_input(0, me.stream);
    me.await_stream();
    if (!is_culprit(me)) call.enqueue(me.stream);
    bystanders.barrier();
    if (is_culprit(me) && culprit_calls) call.enqueue(me.stream);
    call.fetch_output(me.stream);
    if (is_culprit(me)) me.comm->abort("the test says so");
    await_failure(me);
    if (!is_far) {
      me.comm->abort();
      me.await_stream();
    }
    bystanders.barrier();
    if (is_far && !stays_blocked(me)) {
      expect(culprit_calls, "the stream has run past a failed ", name_of(collective));
      call.check(0);
    }
    me.comm->abort();
    me.await_stream();
    bystanders.barrier();
  }
  expect_recovery(me);
}

SCENARIO(mismatch_in_a_fused_launch) {
  const Buffer data = prepare_failure(me);
  expect_blame(me, ErrorCode::kMismatch, [&] {
    me.comm->fuse([&] {
      for (std::size_t call = 0; call < 5; ++call) {
        const Buffer part{static_cast<std::int32_t*>(data.data) + (100 * call),
                          call == 3 && is_culprit(me) ? 98U : 100U, data.type, data.device};
        me.comm->all_reduce(part, part, {}, me.options());
      }
    });
    me.comm->synchronize();
  });
  expect(stays_blocked(me), "the stream has run past a failed call");
  expect_recovery(me);
}

// The culprit sends rank 0 more than it expects, so only its own blocks are not all short.
SCENARIO(mismatch_of_a_short_block) {
  prepare_failure(me);
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;
  for (int peer = 0; peer < me.size; ++peer) {
    inputs.push_back(me.array(is_culprit(me) && peer == 0 ? 50001 : 10, values_of(peer)).all());
    outputs.push_back(me.array(10).all());
  }
  me.await_stream();
  me.comm->barrier();
  expect_error(ErrorCode::kMismatch, "all_to_all",
               [&] { me.comm->all_to_all(inputs, outputs, me.options()).wait(); });
  if (me.rank == 0) expect(stays_blocked(me), "the stream has run past a failed call");
  expect_recovery(me);
}

SCENARIO(refused_launch) {
  const Buffer data = prepare_failure(me);
  const auto call = [&] { me.comm->all_reduce(data, data, {}, me.options()).wait(); };
  if (is_culprit(me)) fail_next_call("cuLaunchKernel", CUDA_ERROR_LAUNCH_FAILED);
  expect_error(ErrorCode::kSystem, "cannot launch ACCL's kernel", call);
}

SCENARIO(refused_pinning) {
  me.join_on_host();
  me.comm->barrier();
  if (is_culprit(me)) {
    std::this_thread::sleep_for(200ms);
    fail_next_call("cuMemHostRegister", CUDA_ERROR_OUT_OF_MEMORY);
  }
  expect_error(ErrorCode::kSystem, "cannot pin", [&] { me.comm->attach_device(me.device); });
}

SCENARIO(no_room_for_slots) {
  if (is_culprit(me)) fail_next_call("cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY);
  me.join();
  me.expect_sum(*me.comm, kElements);
}

SCENARIO(buffer_on_another_gpu) {
  me.join();
  Buffer data = me.array(1).all();
  const auto call = [&] { me.comm->all_reduce(data, data, {}, me.options()); };
  data.device = 99;
  expect_error(ErrorCode::kInvalidArgument, "no CUDA device 99", call);
  data.device = 1 - me.device;
  expect_error(ErrorCode::kInvalidArgument, "has set the group up for GPU", call);
  me.expect_sum(*me.comm, kElements);
}

}  // namespace
}  // namespace accl::test
