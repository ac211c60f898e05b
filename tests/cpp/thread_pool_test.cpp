#include "base/thread_pool.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <vector>

namespace accl::testing {
namespace {

using std::chrono::microseconds;

// Returns how many threads took parts.
std::size_t share_rounds(ThreadPool& threads, microseconds each, microseconds pause) {
  std::mutex mutex;
  std::set<std::thread::id> workers;
  for (std::size_t parts = 0; parts < 40; ++parts) {
    std::vector<int> done(parts);
    threads.share(parts, [&](std::size_t part) {
      std::this_thread::sleep_for(each);
      ++done[part];
      const std::scoped_lock lock(mutex);
      workers.insert(std::this_thread::get_id());
    });
    CHECK(std::ranges::count(done, 1) == parts);
    if (parts % 8 == 0) std::this_thread::sleep_for(pause);
  }
  return workers.size();
}

TEST_CASE("a thread pool does each part once, with as many helpers as its lowest limit") {
  ThreadPool threads;
  CHECK(share_rounds(threads, microseconds(10), {}) == 1);
  threads.limit_to(2);
  threads.limit_to(5);
  const std::size_t workers = share_rounds(threads, microseconds(50), microseconds(2000));
  CHECK(workers > 1);
  CHECK(workers <= 3);
  CHECK(spare_cores(1024) == 0);
}

TEST_CASE("a task runs beside its starter, who does it if no helper is free") {
  ThreadPool threads;
  threads.limit_to(1);
  share_rounds(threads, microseconds(50), {});
  REQUIRE(threads.helpers() == 1);
  std::atomic<bool> has_begun = false;
  std::atomic<bool> may_end = false;
  ThreadPool::Task held([&] {
    has_begun = true;
    while (!may_end) std::this_thread::yield();
  });
  threads.start(held);
  while (!has_begun) std::this_thread::yield();

  std::vector<std::thread::id> runners;
  ThreadPool::Task task([&] { runners.push_back(std::this_thread::get_id()); });
  threads.start(task);
  threads.finish(task);
  threads.start(task);
  while (!task.is_done()) threads.help();
  CHECK(runners == std::vector(2, std::this_thread::get_id()));
  CHECK(!held.is_done());
  may_end = true;
  threads.finish(held);
  CHECK(held.is_done());
}

TEST_CASE("a thread pool's helpers rest once the work is light") {
  ThreadPool threads;
  threads.limit_to(2);
  share_rounds(threads, microseconds(50), {});
  REQUIRE(threads.helpers() == 2);
  for (int round = 0; round < 1000 && threads.helpers() != 0; ++round) {
    threads.share(2, [](std::size_t) {});
    std::this_thread::sleep_for(microseconds(500));
  }
  CHECK(threads.helpers() == 0);
}

}  // namespace
}  // namespace accl::testing
