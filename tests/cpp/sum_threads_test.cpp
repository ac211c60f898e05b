#include "runtime/exec/sum_threads.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <mutex>
#include <set>

namespace accl::testing {
namespace {

TEST_CASE("sum threads do each part once, awake or asleep, and take some of them") {
  runtime::SumThreads threads(2, -1);
  std::mutex mutex;
  std::set<std::thread::id> workers;
  for (std::size_t parts = 0; parts < 40; ++parts) {
    std::vector<int> done(parts);
    threads.share(parts, [&](std::size_t part) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
      ++done[part];
      const std::scoped_lock lock(mutex);
      workers.insert(std::this_thread::get_id());
    });
    CHECK(std::ranges::count(done, 1) == parts);
    if (parts % 8 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  CHECK(workers.size() > 1);
  CHECK(runtime::SumThreads::spare_cores(1024) == 0);
}

}  // namespace
}  // namespace accl::testing
