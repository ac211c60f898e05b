#include <doctest/doctest.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <future>
#include <latch>
#include <vector>

#include "thread_ranks.h"

namespace accl::test {
namespace {

void leave_out_a_rank_that_aborts(Communicator& world) {
  std::vector<std::int32_t> values(1000, world.rank());
  if (world.rank() == 0) {
    world.receive(buffer_of(values), 1);
    world.abort("giving up");
    return;
  }
  try {
    Communicator all = world.shrink({.exclude = std::vector{0}});
    all.barrier();  // So no rank is still joining when rank 0 aborts.
    if (world.rank() == 1) world.send(buffer_of(values), 0);
    world.barrier();
    FAIL_CHECK("the barrier passed");
  } catch (const Error& error) {
    CHECK(std::ranges::equal(error.ranks(), std::vector{0}));
  }
  CHECK(world.ranks_at_fault() == std::vector{0});
  Communicator rest = world.shrink();
  CHECK(std::ranges::equal(rest.parent_ranks(), std::vector{1, 2, 3}));
  CHECK(rest.name() == "world/shrunk");
  rest.all_reduce(buffer_of(values), buffer_of(values));
  CHECK(values == std::vector<std::int32_t>(1000, 6));
}

TEST_CASE("shrink leaves out a rank that has aborted and gone") {
  for (const char* transport : {"auto", "tcp"}) {
    const ScopedSetting chosen("ACCL_TRANSPORT", transport);
    run_ranks(4, leave_out_a_rank_that_aborts);
  }
}

TEST_CASE("an abort ends a shrink that waits for a late rank, and a later shrink works") {
  for (const ShrinkOptions& options : {ShrinkOptions{}, ShrinkOptions{std::vector<int>{}}}) {
    std::latch have_joined(2);
    std::latch has_ended(1);
    run_ranks(2, [&](Communicator& world) {
      have_joined.arrive_and_wait();
      if (world.rank() == 0) {
        auto waiting = std::async(std::launch::async, [&] { world.shrink(options); });
        // One that comes before the shrink has begun leaves it alone.
        while (waiting.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
          world.abort("tired of waiting");
        }
        CHECK_THROWS_WITH(waiting.get(), doctest::Contains("tired of waiting"));
        has_ended.count_down();
      }
      has_ended.wait();
      Communicator both = world.shrink();
      CHECK(both.size() == 2);
      both.barrier();
    });
  }
}

TEST_CASE("a rank that leaves as soon as it has joined does not fail the others' start-up") {
  for (int round = 0; round < 40; ++round) run_ranks(4, [](Communicator&) {});
}

TEST_CASE("any rank can lead a group that meets at a derived id") {
  run_ranks(3, [](Communicator& world) {
    if (world.rank() == 0) return;
    Communicator pair(world.derive_id("pair", 2), 2 - world.rank(), 2);
    std::vector<std::int32_t> values{world.rank()};
    pair.broadcast(buffer_of(values), buffer_of(values), 0);
    CHECK(values[0] == 2);
  });
}

}  // namespace
}  // namespace accl::test
