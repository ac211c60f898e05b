#include <doctest/doctest.h>

#include <algorithm>
#include <cstdint>
#include <latch>
#include <thread>
#include <vector>

#include "thread_comms.h"

namespace accl::test {
namespace {

void check_grown_sum(Communicator& group) {
  std::vector<std::int32_t> values(1000, 1 << group.rank());
  group.all_reduce(buffer_of(values), buffer_of(values));
  CHECK(values == std::vector<std::int32_t>(1000, (1 << group.size()) - 1));
}

TEST_CASE("a group grows by newcomers that are threads") {
  for (const char* transport : {"auto", "tcp"}) {
    const ScopedSetting chosen("ACCL_TRANSPORT", transport);
    const UniqueId id = UniqueId::create();
    const auto come = [&] {
      Communicator grown = Communicator::join(id);
      CHECK(grown.rank() >= 2);
      CHECK(grown.name() == "world/grown");
      check_grown_sum(grown);
    };
    const std::jthread first([&] { CHECK_NOTHROW(come()); });
    const std::jthread second([&] { CHECK_NOTHROW(come()); });
    run_ranks(2, [&](Communicator& world) {
      Communicator grown = world.grow(2, world.rank() == 1 ? std::optional(id) : std::nullopt);
      CHECK(grown.rank() == world.rank());
      CHECK(std::ranges::equal(grown.parent_ranks(), std::vector{0, 1}));
      check_grown_sum(grown);
      check_grown_sum(world);
    });
  }
}

TEST_CASE("members learn that one of them missed a vote to grow, even in a failed group") {
  for (const bool has_missed : {false, true}) {
    std::latch have_verdicts(3);
    run_comms("aab", [&](runtime::CommImpl& comm) {
      runtime::ProgressEngine& engine = comm.worker()->engine();
      runtime::GrowMailbox& mailbox = comm.state().grow_mailbox();
      const int rank = comm.members().rank();
      engine.run([&] { mailbox.open(); });
      try {
        comm.all_gather()(rank);
        if (rank == 0) comm.state().abort("the test says so", true);
      } catch (const Error& error) {
        CHECK(error.code() == ErrorCode::kAborted);
      }
      // The others have asked by the time that it knows.
      if (rank == 2) std::this_thread::sleep_for(std::chrono::milliseconds(50));
      const bool asks = rank != 2 || !has_missed;
      engine.run([&] {
        mailbox.settle(asks);
        if (asks) mailbox.ask_all();
      });
      std::optional<bool> verdict;
      while (asks && !verdict) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        engine.run([&] { verdict = mailbox.verdict(); });
      }
      if (asks) CHECK(verdict == std::optional(!has_missed));
      have_verdicts.arrive_and_wait();
    });
  }
}

}  // namespace
}  // namespace accl::test
