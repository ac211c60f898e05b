// Times float32 allreduces among threads, and prints the nanoseconds that one takes.
// watching_cost.py builds and runs it, as: watching_cost RANKS BYTES blocking|async BATCHES CALLS

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "accl/communicator.h"

namespace {

struct Case {
  int ranks;
  std::size_t count;
  bool async;
  int batches;
  int calls;
};

// From the last core down, since the first ones take most interrupts.
void keep_to_one_core(int rank) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  for (int core = CPU_SETSIZE - 1; core >= 0; --core) {
    if (CPU_ISSET(core, &cores) && rank-- != 0) CPU_CLR(core, &cores);
  }
  sched_setaffinity(0, sizeof cores, &cores);
}

// The lower quartile of the batches, since other work on the machine only ever adds time.
double time_rank(const Case& run, const accl::UniqueId& id, int rank) {
  accl::Communicator group(id, rank, run.ranks);
  keep_to_one_core(rank);
  std::vector<float> input(run.count, 1);
  std::vector<float> output(run.count);
  const accl::Buffer in{input.data(), run.count, accl::DataType::kFloat32};
  const accl::Buffer out{output.data(), run.count, accl::DataType::kFloat32};
  std::vector<double> times;
  for (int batch = 0; batch < run.batches; ++batch) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < run.calls; ++call) {
      group.all_reduce(in, out, {}, {.async = run.async}).wait();
    }
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    times.push_back(taken.count() / run.calls);
  }
  if (output != std::vector(run.count, static_cast<float>(run.ranks))) {
    throw std::runtime_error("the result is wrong");
  }
  std::ranges::sort(times);
  return times[times.size() / 4];
}

}  // namespace

int main(int count, char** words) {
  if (count != 6) return 2;
  const Case run{std::stoi(words[1]), std::stoul(words[2]) / sizeof(float),
                 std::string(words[3]) == "async", std::stoi(words[4]), std::stoi(words[5])};
  const accl::UniqueId id = accl::UniqueId::create();
  std::vector<std::jthread> others;
  for (int rank = 1; rank < run.ranks; ++rank) others.emplace_back(time_rank, run, id, rank);
  std::printf("%.1f\n", time_rank(run, id, 0));
}
