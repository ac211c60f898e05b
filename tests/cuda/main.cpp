// One process of a job, with a thread for each DEVICE. cuda_jobs.py starts it.
//
// usage: accl_cuda_ranks SCENARIO JOB SIZE FIRST_RANK DEVICE...

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

#include "rank.h"

namespace accl::test {
namespace {

std::map<std::string, void (*)(Rank&)>& scenarios() {
  static std::map<std::string, void (*)(Rank&)> all;
  return all;
}

void run_rank(const std::string& scenario, const std::string& job, int rank, int size, int device,
              bool shares_context) {
  // Outside the try block, since after a failed check its destructor could wait for ever.
  std::optional<Rank> me;
  try {
    expect(scenarios().contains(scenario), "there is no scenario ", scenario);
    cuda(cuInit(0));
    scenarios().at(scenario)(me.emplace(job, rank, size, device, shares_context));
    if (me->comm && !me->comm->error()) me->free_arrays();
    me->comm.reset();  // Freeing an array would wait for a stream that a failed group holds.
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "rank %d failed: %s\n", rank, error.what());
    std::_Exit(EXIT_FAILURE);
  }
}

}  // namespace

bool add_scenario(const char* name, void (*body)(Rank&)) {
  return scenarios().emplace(name, body).second;
}

}  // namespace accl::test

int main(int count, char** words) {
  const std::vector<std::string> arguments(words + 1, words + count);
  const int size = std::stoi(arguments.at(2));
  int rank = std::stoi(arguments.at(3));
  std::vector<std::jthread> threads;
  const auto devices = std::span(arguments).subspan(4);
  for (const std::string& device : devices) {
    threads.emplace_back(accl::test::run_rank, arguments[0], arguments[1], rank++, size,
                         std::stoi(device), std::ranges::count(devices, device) > 1);
  }
}
