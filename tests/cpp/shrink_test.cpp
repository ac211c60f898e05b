#include <doctest/doctest.h>

#include <algorithm>
#include <cstdint>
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
