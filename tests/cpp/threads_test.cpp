// What other threads may do to a group and its calls, which is what ThreadSanitizer looks at.

#include <algorithm>
#include <array>
#include <atomic>
#include <barrier>
#include <chrono>
#include <future>
#include <latch>
#include <random>

#include "thread_ranks.h"

namespace accl::test {
namespace {

using Numbers = std::vector<std::int32_t>;
using std::chrono::microseconds;

void on_both_transports(const std::function<void()>& body) {
  for (const char* transport : {"auto", "tcp"}) {
    CAPTURE(transport);
    const ScopedSetting forced("ACCL_TRANSPORT", transport);
    body();
  }
}

bool all_are(const Numbers& numbers, int wanted) {
  return std::ranges::all_of(numbers, [&](int number) { return number == wanted; });
}

// Adds ones until a call fails, and checks each sum that is returned as a success.
void add_until_failure(Communicator& comm, std::size_t count, bool async) {
  Numbers ones(count, 1);
  Numbers sums(count);
  for (;;) {
    comm.all_reduce(buffer_of(ones), buffer_of(sums), {}, {.async = async}).wait();
    CHECK(all_are(sums, comm.size()));
  }
}

}  // namespace

TEST_CASE("async calls may be polled, awaited and continued from other threads") {
  on_both_transports([] {
    run_ranks(3, [](Communicator& comm) {
      constexpr int kCalls = 24;
      std::vector<Numbers> arrays;
      std::vector<Work> works;
      std::latch called_back(kCalls);
      std::atomic<int> errors = 0;
      arrays.reserve(kCalls);
      works.reserve(kCalls);
      for (int call = 0; call < kCalls; ++call) {
        const Buffer buffer = buffer_of(arrays.emplace_back(1 + (call * call * 97), call));
        works.push_back(comm.all_reduce(buffer, buffer, {}, {.async = true}));
        works.back().then([&](const std::exception_ptr& error) {
          errors += error ? 1 : 0;
          called_back.count_down();
        });
      }
      const auto check_each = [&](const std::function<void(const Work&)>& await) {
        for (int call = 0; call < kCalls; ++call) {
          await(works[call]);
          CHECK(all_are(arrays[call], call * comm.size()));
        }
      };
      {
        const std::jthread waits(check_each, [](const Work& work) { work.wait(); });
        const std::jthread polls(check_each, [](const Work& work) {
          while (!work.done()) std::this_thread::sleep_for(microseconds(50));
        });
        check_each([](const Work& work) {
          while (!work.wait_for(std::chrono::milliseconds(1))) CHECK(!work.error());
        });
      }
      called_back.wait();
      CHECK(errors == 0);
    });
  });
}

TEST_CASE("groups that share an endpoint may each be called from a thread of its own") {
  on_both_transports([] {
    run_ranks(3, [](Communicator& world) {
      std::array groups{world.split(0, 0).value(), world.split(0, -world.rank()).value()};
      const auto exchange = [](Communicator& comm) {
        for (int round = 1; round <= 12; ++round) {
          Numbers mine(std::size_t{1} << (round + 4), round);
          Numbers theirs(mine.size());
          const Work sent = comm.send(buffer_of(mine), (comm.rank() + 1) % 3, 0, {.async = true});
          CHECK(comm.receive(buffer_of(theirs), kAnySource).source() == (comm.rank() + 2) % 3);
          sent.wait();
          comm.all_reduce(buffer_of(theirs), buffer_of(theirs));
          CHECK(all_are(theirs, 3 * round));
        }
      };
      auto other = std::async(std::launch::async, exchange, std::ref(groups[0]));
      exchange(groups[1]);
      other.get();
    });
  });
}

TEST_CASE("a split that one rank's config makes impossible fails on all ranks") {
  std::latch failed(2);
  run_ranks(2, [&](Communicator& world) {
    const Config config{.machine = world.rank() == 1 ? "no machine" : ""};
    CHECK_THROWS_WITH(world.split(0, 0, config), doctest::Contains("split: "));
    failed.arrive_and_wait();
  });
}

TEST_CASE("inline calls that borrow the large slots may come from several threads") {
  run_ranks(1, [](Communicator& world) {
    std::array groups{world.split(0, 0).value(), world.split(0, 0).value()};
    const auto add = [](Communicator& comm) {
      comm.set_rules({{.knobs = {.slice_bytes = 1 << 20, .connections = 2}}});
      Numbers sums(1 << 17);
      for (int round = 0; round < 20; ++round) {
        Numbers own(sums.size(), round);
        comm.all_reduce(buffer_of(own), buffer_of(sums));
        CHECK(all_are(sums, round));
      }
    };
    auto other = std::async(std::launch::async, add, std::ref(groups[0]));
    add(groups[1]);
    other.get();
  });
}

TEST_CASE("an abort from another thread, at any moment, ends every rank's call") {
  on_both_transports([] {
    std::mt19937 random(8);
    for (int round = 0; round < 6; ++round) {
      const microseconds delay(random() % 20'000);
      std::latch joined(3);
      const auto errors = try_ranks(3, [&](Communicator& comm) {
        joined.arrive_and_wait();
        const std::jthread aborter([&] {
          std::this_thread::sleep_for(delay);
          if (comm.rank() == round % 3) comm.abort("enough");
        });
        add_until_failure(comm, round < 2 ? 5 : 100'000, round % 2 == 1);
      });
      for (const std::string& error : errors) {
        CAPTURE(error);
        CHECK(error.find("enough") != std::string::npos);
      }
    }
  });
}

TEST_CASE("a failure completes every pending call, whose buffers may then be freed") {
  on_both_transports([] {
    std::barrier posted(3);
    run_ranks(3, [&](Communicator& world) {
      Communicator comm = world.split(0, 0).value();
      std::vector<Numbers> arrays(6, Numbers(60'000, 1));
      std::vector<Work> works;
      if (comm.rank() != 2) {
        works.push_back(comm.receive(buffer_of(arrays[0]), 2, 0, {.async = true}));
        for (Numbers& array : std::span(arrays).subspan(1)) {
          works.push_back(comm.all_reduce(buffer_of(array), buffer_of(array), {}, {.async = true}));
        }
      }
      posted.arrive_and_wait();
      if (comm.rank() == 2) comm.close();
      for (const Work& work : works) CHECK_THROWS_WITH(work.wait(), doctest::Contains("rank 2"));
      arrays.clear();

      Numbers ones(60'000, 1);
      world.all_reduce(buffer_of(ones), buffer_of(ones));
      CHECK(all_are(ones, 3));
    });
  });
}

}  // namespace accl::test
