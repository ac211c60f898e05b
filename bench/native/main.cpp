// The native half of `accl bench`, which starts it: ranks as threads, on host or CUDA buffers.

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>
#include <thread>
#include <vector>

#include "gpus.h"
#include "job.h"
#include "library.h"
#include "netns.h"
#include "rank.h"
#include "record.h"
#include "team.h"

namespace accl::bench {
namespace {

// Ends the process without unwinding: destructors would wait for ranks that wait for this one.
[[noreturn]] void die(const std::string& who, const std::exception& error) {
  std::fprintf(stderr, "%s: %s\n", who.c_str(), error.what());
  std::_Exit(EXIT_FAILURE);
}

void run_rank(const Job& job, int thread, Team& team, const Connect& connect) {
  const std::string who = job.library + " rank " + std::to_string(job.rank_of(thread));
  std::unique_ptr<Rank> rank;
  try {
    enter_netns(job.hosts[job.placements[thread].host].netns);
    team.join(thread);
    rank = std::make_unique<Rank>(job, thread, team, connect);
    for (const Trial& trial : job.trials) rank->measure(trial);
    team.barrier(thread);
    rank.reset();
    team.leave(thread);
  } catch (const std::exception& error) {
    die(who, error);
  }
}

void run(const Job& job) {
  const Connect connect = job.library == "nccl" ? load_nccl(job) : load_accl(job);
  Team team(job);
  std::vector<std::jthread> threads;
  threads.reserve(job.placements.size());
  for (int thread = 0; thread < job.threads(); ++thread) {
    threads.emplace_back([&, thread] { run_rank(job, thread, team, connect); });
  }
}

}  // namespace
}  // namespace accl::bench

int main(int argc, char** argv) try {
  using namespace accl::bench;
  const std::vector<std::string> words(argv + 1, argv + argc);
  reserve_output();
  if (words.size() == 2 && words[0] == "run") {
    run(read_job(words[1]));
  } else if (words.size() == 1 && words[0] == "gpus") {
    list_gpus();
  } else if (words.size() == 1 && words[0] == "pcie") {
    measure_pcie();
  } else {
    std::fputs("usage: accl-bench-driver run JOB | gpus | pcie\nUse `accl bench`.\n", stderr);
    return 2;
  }
} catch (const std::exception& error) {
  accl::bench::die("accl bench", error);
}
