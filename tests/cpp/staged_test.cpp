// The CPU's side of CUDA calls that go through host memory, for plans of the test's own choice.

#include <algorithm>
#include <barrier>
#include <functional>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "host_launcher.h"
#include "runtime/comm/arguments.h"
#include "runtime/device/channel_setup.h"
#include "runtime/exec/executor.h"
#include "thread_comms.h"

namespace accl::test::staged {
namespace {

using collectives::Choice;
using collectives::Network;
using runtime::CommImpl;
using Values = std::vector<float>;

// A rank whose group has a channel.
struct Staged {
  CommImpl& comm;
  std::shared_ptr<runtime::Channel> channel;
};

void run_staged(std::string_view hosts, const std::function<void(Staged&)>& body) {
  run_comms(hosts, [&](CommImpl& comm) {
    runtime::ChannelSet& channels = comm.worker()->channels();
    channels.launcher = std::make_unique<HostLauncher>();
    Staged rank{comm, runtime::set_up_channel(comm.state().context(), channels, {plan::Machine("")},
                                              0, comm.all_gather())
                          .channel};
    body(rank);
  });
}

// Returns the number of slices.
std::uint32_t run(Staged& me, const plan::Shape& shape, const Choice& choice, runtime::Call& call) {
  CommImpl& comm = me.comm;
  runtime::ExecContext& context = comm.state().context();
  const runtime::Membership& group = comm.members();
  const plan::Plan plan = collectives::write_plan(shape, group.topology(), group.rank(), choice);
  call.plan = &plan;
  call.timeout = group.config().timeout;
  const runtime::Layout layout(context.segment, call, runtime::Staging::kDeviceRing);
  const auto done = std::make_shared<runtime::Completion>(context.status);
  cuda::Program program{.call = me.channel->number_call(false), .slices = layout.slicing().slices};
  const runtime::DeviceJob job{.context = context.status.share(context),
                               .start =
                                   [&](std::size_t) {
                                     return std::make_unique<runtime::Executor>(
                                         context, runtime::Call(call));
                                   },
                               .slices = program.slices,
                               .stage_blocks = 1,
                               .completion = done};
  me.channel->queue().expect(job);
  comm.worker()->engine().run(
      [&] { comm.worker()->channels().add(me.channel, program.call, job); });
  me.channel->sequence().enqueue(program, nullptr);
  Work(done).wait();
  return layout.slicing().slices;
}

void run(Staged& me, const plan::Shape& shape, const Choice& choice, Values& input,
         Values& output) {
  const runtime::Membership& group = me.comm.members();
  const std::array buffers{Buffer{input.data(), input.size(), DataType::kFloat32, 0},
                           Buffer{output.data(), output.size(), DataType::kFloat32, 0}};
  runtime::CallBuilder builder(shape.collective, group.rank(), group.size());
  if (shape.collective == Collective::kReduceScatter) {
    builder.set_output(buffers[1]);
    builder.set_input(Blocks(buffers).first(1));
  } else if (shape.collective == Collective::kAllGather) {
    builder.set_input(buffers[0]);
    builder.set_output(Blocks(buffers).last(1));
  } else {
    builder.set_input(buffers[0]);
    builder.set_output(buffers[1]);
  }
  runtime::Call& call = builder.finish();
  call.knobs.slice_bytes = 4 * kKiB;
  run(me, shape, choice, call);
}

// Small enough that bf16 holds every sum.
Values values_of(std::size_t count, int rank, int block = 0) {
  Values values(count);
  for (std::size_t at = 0; at < count; ++at) {
    values[at] = static_cast<float>((at + (3 * rank) + (5 * block)) % 23);
  }
  return values;
}

Values sum_of(std::size_t count, int ranks, int block = 0) {
  Values sum(count);
  for (int rank = 0; rank < ranks; ++rank) {
    std::ranges::transform(sum, values_of(count, rank, block), sum.begin(), std::plus());
  }
  return sum;
}

void check_blocks(Staged& me, const Choice& choice, std::size_t count) {
  const int rank = me.comm.members().rank();
  const int ranks = me.comm.members().size();
  Values own = values_of(count, rank);
  Values blocks;
  Values expected;
  for (int block = 0; block < ranks; ++block) {
    std::ranges::copy(values_of(count, rank, block), std::back_inserter(blocks));
    std::ranges::copy(values_of(count, block), std::back_inserter(expected));
  }
  Values all(expected.size());
  run(me, {.collective = Collective::kAllGather, .on_device = true}, choice, own, all);
  CHECK(all == expected);
  for (const Compression compression : {Compression::kNone, Compression::kBFloat16}) {
    plan::Shape shape{.on_device = true, .compression = compression};
    Values sum(count);
    run(me, shape, choice, own, sum);
    CHECK(sum == sum_of(count, ranks));
    shape.collective = Collective::kReduceScatter;
    run(me, shape, choice, blocks, sum);
    CHECK(sum == sum_of(count, ranks, rank));
  }
}

TEST_CASE("staged calls are right between uneven hosts, in one slice and round the ring") {
  for (const std::string_view hosts : {"abacd", "abcdeeba"}) {
    run_staged(hosts, [](Staged& me) {
      for (const Network network : {Network::kMesh, Network::kRing, Network::kHalving}) {
        for (const std::size_t count : {3, 10'007}) check_blocks(me, {network}, count);
      }
    });
  }
}

// What `from` sends to `to`: from nothing to a few slots, and the same on every rank.
Values block_between(int from, int to, int seed) {
  const std::uint64_t draw = hash_of(from, to, seed);
  Values block(draw % 5 == 0 ? 0 : (draw >> 8U) % (std::size_t{1} << (6 + (2 * seed))));
  std::iota(block.begin(), block.end(), static_cast<float>(draw % 1000));
  return block;
}

std::uint32_t check_all_to_all(Staged& me, const std::function<Values(int, int)>& block) {
  const int rank = me.comm.members().rank();
  const int ranks = me.comm.members().size();
  std::vector<Values> sent(ranks);
  std::vector<Values> received(ranks);
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;
  for (int peer = 0; peer < ranks; ++peer) {
    sent[peer] = block(rank, peer);
    received[peer].assign(block(peer, rank).size(), -1);
    inputs.push_back({sent[peer].data(), sent[peer].size(), DataType::kFloat32, 0});
    outputs.push_back({received[peer].data(), received[peer].size(), DataType::kFloat32, 0});
  }
  runtime::CallBuilder builder(Collective::kAllToAll, rank, ranks);
  builder.set_input(inputs);
  builder.set_output(outputs);
  const std::uint32_t slices =
      run(me, {.collective = Collective::kAllToAll, .on_device = true}, {}, builder.finish());
  for (int peer = 0; peer < ranks; ++peer) CHECK((received[peer] == block(peer, rank)));
  return slices;
}

TEST_CASE("each pair of a staged all_to_all cuts its block alike, whatever its other pairs send") {
  run_staged("aaaa", [](Staged& me) {
    for (int seed = 0; seed < 9; ++seed) {
      check_all_to_all(me, [&](int from, int to) { return block_between(from, to, seed); });
    }
    // This fits one cell, and must be pipelined even so.
    const auto even = [](int from, int to) { return values_of(100'000, from, to); };
    CHECK(check_all_to_all(me, even) > 1);
  });
}

TEST_CASE("a broadcast leaves a rank's pinned slots alone until that rank has begun it") {
  std::barrier connected(4);
  run_staged("aabb", [&](Staged& me) {
    const runtime::Membership& group = me.comm.members();
    const plan::Shape shape{.collective = Collective::kBroadcast, .on_device = true};
    const Values sent = values_of(1000, 0);
    Values values = values_of(1000, group.rank());
    run(me, shape, {}, values, values);

    // As the call before may still use them.
    const std::span<std::byte> slots =
        me.comm.state().context().segment.device_ring(group.rank()).first(64 * kKiB);
    if (group.rank() == 2) std::ranges::fill(slots, std::byte{7});
    connected.arrive_and_wait();
    if (group.rank() == 2) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      CHECK(std::ranges::count(slots, std::byte{7}) == std::ssize(slots));
      std::ranges::fill(slots, std::byte{7});
    }
    values = values_of(1000, group.rank());
    run(me, shape, {}, values, values);
    CHECK(values == sent);
  });
}

}  // namespace
}  // namespace accl::test::staged
