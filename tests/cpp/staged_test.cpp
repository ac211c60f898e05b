// The CPU's side of CUDA calls that go through host memory. Each rank's thread plays its stream: it
// works the sync flags as a StreamLauncher's stream does, and its buffers are in host memory.

#include <algorithm>
#include <barrier>
#include <cstring>
#include <functional>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/comm/arguments.h"
#include "runtime/exec/executor.h"
#include "thread_comms.h"

namespace accl::test::staged {
namespace {

using collectives::Choice;
using collectives::Network;
using runtime::CommImpl;
using Values = std::vector<float>;

void await_flag(const runtime::GroupStatus& status, std::uint32_t& flag, std::uint32_t value) {
  while (cuda::load_flag(flag) < value && !status.failed()) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

void play_stream(const CommImpl& comm, const runtime::Layout& layout) {
  cuda::SyncFlags& sync_flags = comm.worker()->channel().flags();
  const auto copy = [&](std::uint32_t slice, bool in) {
    cuda::SliceCopies copies;
    layout.list_copies(slice, copies);
    for (const cuda::Copy& one : in ? copies.in : copies.out) {
      std::memcpy(one.target, one.source, one.bytes);
    }
    cuda::store_flag(in ? sync_flags.copied_in : sync_flags.copied_out, slice + 1);
  };
  const std::uint32_t depth = layout.slicing().depth;
  for (std::uint32_t step = 0; step <= layout.slicing().slices; ++step) {
    if (step < layout.slicing().slices) {
      if (step >= depth) await_flag(comm.status(), sync_flags.may_copy_out, step + 1);
      copy(step, false);
    }
    if (step == 0) continue;
    await_flag(comm.status(), sync_flags.may_copy_in, step);
    copy(step - 1, true);
  }
}

// Returns the number of slices.
std::uint32_t run(CommImpl& comm, const plan::Shape& shape, const Choice& choice,
                  runtime::Call& call) {
  runtime::ExecContext& context = comm.state().context();
  const runtime::Membership& group = comm.members();
  const plan::Plan plan = collectives::write_plan(shape, group.topology(), group.rank(), choice);
  call.plan = &plan;
  call.timeout = group.config().timeout;
  const runtime::Layout layout(context.segment, call, runtime::Staging::kDeviceRing);
  const auto done = std::make_shared<runtime::Completion>(context.status);
  comm.worker()->engine().run([&] {
    const auto start = [&] {
      return std::make_unique<runtime::Executor>(context, runtime::Call(call));
    };
    comm.worker()->channel().queue().add(1, {.context = context.status.share(context),
                                             .start = start,
                                             .slices = layout.slicing().slices,
                                             .completion = done});
  });
  cuda::store_flag(comm.worker()->channel().flags().holder, 1);
  play_stream(comm, layout);
  Work(done).wait();
  return layout.slicing().slices;
}

void run(CommImpl& comm, const plan::Shape& shape, const Choice& choice, Values& input,
         Values& output) {
  const runtime::Membership& group = comm.members();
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
  run(comm, shape, choice, call);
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

void check_blocks(CommImpl& comm, const Choice& choice, std::size_t count) {
  const int rank = comm.members().rank();
  const int ranks = comm.members().size();
  Values own = values_of(count, rank);
  Values blocks;
  Values expected;
  for (int block = 0; block < ranks; ++block) {
    std::ranges::copy(values_of(count, rank, block), std::back_inserter(blocks));
    std::ranges::copy(values_of(count, block), std::back_inserter(expected));
  }
  Values all(expected.size());
  run(comm, {.collective = Collective::kAllGather, .on_device = true}, choice, own, all);
  CHECK(all == expected);
  for (const Compression compression : {Compression::kNone, Compression::kBFloat16}) {
    plan::Shape shape{.on_device = true, .compression = compression};
    Values sum(count);
    run(comm, shape, choice, own, sum);
    CHECK(sum == sum_of(count, ranks));
    shape.collective = Collective::kReduceScatter;
    run(comm, shape, choice, blocks, sum);
    CHECK(sum == sum_of(count, ranks, rank));
  }
}

TEST_CASE("staged calls are right between uneven hosts, in one slice and round the ring") {
  for (const std::string_view hosts : {"abacd", "abcdeeba"}) {
    run_comms(hosts, [](CommImpl& comm) {
      for (const Network network : {Network::kMesh, Network::kRing, Network::kHalving}) {
        for (const std::size_t count : {3, 10'007}) check_blocks(comm, {network}, count);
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

std::uint32_t check_all_to_all(CommImpl& comm, const std::function<Values(int, int)>& block) {
  const int rank = comm.members().rank();
  const int ranks = comm.members().size();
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
      run(comm, {.collective = Collective::kAllToAll, .on_device = true}, {}, builder.finish());
  for (int peer = 0; peer < ranks; ++peer) CHECK((received[peer] == block(peer, rank)));
  return slices;
}

TEST_CASE("each pair of a staged all_to_all cuts its block alike, whatever its other pairs send") {
  run_comms("aaaa", [](CommImpl& comm) {
    for (int seed = 0; seed < 9; ++seed) {
      check_all_to_all(comm, [&](int from, int to) { return block_between(from, to, seed); });
    }
    // This fits one cell, and must be pipelined even so.
    const auto even = [](int from, int to) { return values_of(100'000, from, to); };
    CHECK(check_all_to_all(comm, even) > 1);
  });
}

TEST_CASE("a call that is refused for lost staging blames whom the first failure did") {
  std::barrier formed(3);
  run_comms("aaa", [&](CommImpl& comm) {
    formed.arrive_and_wait();
    if (comm.members().rank() != 0) return;
    comm.worker()->engine().run([&] {
      runtime::DeviceQueue& queue = comm.worker()->channel().queue();
      comm.status().fail(Error(ErrorCode::kTimeout, "rank 2 is silent", {2}));
      queue.spoil(comm.status());
      const Error refusal = queue.refusal_for(comm.state().context());
      CHECK(std::ranges::equal(refusal.ranks(), std::array{2}));
      CHECK(std::string_view(refusal.what()).ends_with("after this error: rank 2 is silent"));
    });
  });
}

TEST_CASE("a broadcast leaves a rank's pinned slots alone until that rank has begun it") {
  std::barrier connected(4);
  run_comms("aabb", [&](CommImpl& comm) {
    const runtime::Membership& group = comm.members();
    const plan::Shape shape{.collective = Collective::kBroadcast, .on_device = true};
    const Values sent = values_of(1000, 0);
    Values values = values_of(1000, group.rank());
    run(comm, shape, {}, values, values);

    // As another group's call would use them.
    const std::span<std::byte> slots =
        comm.state().context().segment.arena(group.rank()).device_ring().first(64 * kKiB);
    if (group.rank() == 2) std::ranges::fill(slots, std::byte{7});
    connected.arrive_and_wait();
    if (group.rank() == 2) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      CHECK(std::ranges::count(slots, std::byte{7}) == std::ssize(slots));
      std::ranges::fill(slots, std::byte{7});
    }
    values = values_of(1000, group.rank());
    run(comm, shape, {}, values, values);
    CHECK(values == sent);
  });
}

}  // namespace
}  // namespace accl::test::staged
