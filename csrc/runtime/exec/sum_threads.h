#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

namespace accl::runtime {

// Threads that take parts of the engine's long sums. The engine takes parts too, so it never waits
// for one of them to wake up.
class SumThreads {
 public:
  // How many a rank may have if so many share this thread's CPUs. Each keeps two, for its program
  // and its engine.
  static int spare_cores(int ranks);

  // They keep to `numa_node`, unless that is negative.
  SumThreads(int count, int numa_node);
  SumThreads(const SumThreads&) = delete;
  SumThreads& operator=(const SumThreads&) = delete;
  ~SumThreads();

  // Calls `work`, which must not throw, once for each part. Returns when all have been done.
  void share(std::size_t parts, const std::function<void(std::size_t part)>& work);

 private:
  bool do_a_part();
  void serve();

  const std::function<void(std::size_t)>* work_ = nullptr;  // Fixed while a part is unfinished.
  std::atomic<std::size_t> unclaimed_{0};
  std::atomic<std::size_t> unfinished_{0};
  std::atomic<std::uint32_t> wake_ups_{0};
  std::atomic<bool> stopping_{false};
  std::vector<std::thread> threads_;
};

}  // namespace accl::runtime
