// Scenarios of calls that ranks make in different orders, in several groups and on several streams.

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "rank.h"

namespace accl::test {
namespace {

// One rank's part in a call.
struct Step {
  std::function<void(CUstream)> enqueue;
  Array* result = nullptr;
  Values expected;
};

Step sum_in(Rank& me, Communicator& group, std::size_t count, int round) {
  Array& data = me.array(count, values_of(group.rank(), round));
  return {
      [&](CUstream stream) { group.all_reduce(data.all(), data.all(), {}, {.stream = stream}); },
      &data, sums_of(group.size(), round)};
}

Step transfer_in(Rank& me, Communicator& group, int from, int to, std::size_t count, int round) {
  using enum Transfer::Direction;
  const bool sends = group.rank() == from;
  Array& data = sends ? me.array(count, values_of(from, round)) : me.array(count);
  const std::array batch{Transfer{sends ? kSend : kReceive, data.all(), sends ? to : from}};
  return {[&group, batch](CUstream stream) { group.transfer(batch, {.stream = stream}); }, &data,
          values_of(from, round)};
}

// Each step has a stream to itself, with nothing behind it that could hold up a hardware queue.
void run_at_once(Rank& me, std::span<const Step> steps, std::vector<CUstream>& streams) {
  while (streams.size() < steps.size()) streams.push_back(me.new_stream());
  me.await_stream();
  for (std::size_t i = 0; i < steps.size(); ++i) steps[i].enqueue(streams[i]);
  for (CUstream stream : streams) cuda(cuStreamSynchronize(stream));
  for (const Step& step : steps)
    me.expect_values(*step.result, step.expected, "a call among others");
}

Communicator attached_split(Rank& me, int color) {
  Communicator group = *me.comm->split(color, me.rank);
  group.attach_device(me.device);
  return group;
}

// All ranks draw the same calls, and each makes its own in an order of its own.
SCENARIO(random_orders) {
  me.join();
  const char* setting = std::getenv("TEST_SEED");
  const unsigned seed = setting != nullptr ? std::stoul(setting) : 0;
  std::mt19937 shared(seed);
  std::mt19937 own((seed * 64) + me.rank + 1);
  constexpr std::array<std::size_t, 4> kCounts{3, 5001, 40'003, 140'009};
  const auto draw_count = [&] { return kCounts[shared() % kCounts.size()]; };

  std::vector<Communicator> groups;
  for (const int color : {0, me.rank % 2, me.rank / 2, (me.rank + 1) % me.size / 2, 0}) {
    groups.push_back(attached_split(me, color));
  }
  std::vector<CUstream> streams;
  for (int round = 0; round < 3; ++round) {
    std::vector<Step> steps;
    for (Communicator& group : groups) {
      const std::size_t count = draw_count();
      if (shared() % 4 != 0) steps.push_back(sum_in(me, group, count, round));

      const auto from = static_cast<int>(shared() % group.size());
      const auto to = static_cast<int>(shared() % group.size());
      for (const auto& [sender, receiver] : {std::pair(from, to), std::pair(to, from)}) {
        const std::size_t sent = draw_count();
        if (shared() % 2 == 0 || from == to) continue;
        if (group.rank() == from || group.rank() == to) {
          steps.push_back(transfer_in(me, group, sender, receiver, sent, round));
        }
      }
    }
    std::ranges::shuffle(steps, own);
    run_at_once(me, steps, streams);
  }
  me.free_arrays();
}

// Rank 1 makes its call only once rank 0 has got past a later one, and past work of its own.
SCENARIO(late_peer_of_another_group) {
  me.join();
  Communicator late = attached_split(me, me.rank == 2 ? 1 : 0);
  Communicator prompt = attached_split(me, me.rank == 1 ? 1 : 0);
  CUstream other = me.new_stream();
  for (const std::size_t count : {5, 300'007}) {
    const Step waiting = sum_in(me, late, count, 0);
    me.await_stream();
    char token = 0;
    if (me.rank == 1) me.comm->receive({&token, 1}, 0);
    waiting.enqueue(other);
    me.expect_sum(prompt, count);
    if (me.rank == 0) me.comm->send({&token, 1}, 1);
    cuda(cuStreamSynchronize(other));
    me.expect_values(*waiting.result, waiting.expected, "the call that waited");
  }
  me.free_arrays();
}

SCENARIO(many_groups) {
  me.join();
  std::vector<Communicator> groups;
  for (int i = 0; i < 200; ++i) me.expect_sum(groups.emplace_back(*me.comm->split(0, me.rank)), 33);
  me.expect_sum(groups.back(), 1'200'007);
  me.free_arrays();
}

// Each rank waits for one group's call before it makes the other's.
SCENARIO(cycle_of_groups) {
  me.join();
  std::vector<Communicator> groups;
  for (const char* name : {"first", "second"}) {
    groups.push_back(
        *me.comm->split(0, me.rank, Config{.name = name, .timeout = std::chrono::seconds(2)}));
    groups.back().attach_device(me.device);
  }
  Array& data = me.array(5001, values_of(me.rank));
  me.comm->barrier();
  const Work work = groups[me.rank].all_reduce(data.all(), data.all(), {}, me.options());
  const Error error = expect_error(ErrorCode::kTimeout, "", [&] { work.wait(); });
  (void)std::fprintf(stderr, "error: %s\n", error.what());
  me.comm->barrier();
  for (Communicator& group : groups) group.abort();
  me.await_stream();
}

}  // namespace
}  // namespace accl::test
