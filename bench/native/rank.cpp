#include "rank.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>
#include <vector>

#include "netns.h"
#include "record.h"

namespace accl::bench {
namespace {

std::unique_ptr<Device> make_device(int gpu) {
  return gpu == kHostMemory ? make_host_device() : make_cuda_device(gpu);
}

}  // namespace

Rank::Rank(const Job& job, int thread, Team& team, const Connect& connect)
    : job_(job),
      thread_(thread),
      team_(team),
      device_(make_device(job.placements[thread].gpu)),
      workspace_(job, thread, *device_),
      matmul_(thread == 0 && !job.cublas.empty()
                  ? std::make_unique<Matmul>(job.cublas, job.placements[thread].gpu)
                  : nullptr),
      library_(connect(team, thread)) {
  if (job.registered) {
    for (const Buffer& buffer : workspace_.allocations()) library_->register_buffer(buffer);
  }
  team_.barrier(thread_);
}

void Rank::measure(const Trial& trial) {
  const Arguments arguments = workspace_.arguments(trial);
  const Action call = library_->bind(arguments);
  workspace_.fill(trial, ++shift_);
  time(call, job_.warmups);

  const int iterations = choose_iterations(call);
  const bool graphed = job_.graph_launches > 0;
  const Action action = graphed ? capture(call, iterations) : call;
  const int times = graphed ? job_.graph_launches : iterations;
  const double calls = graphed ? 1.0 * times * iterations : iterations;

  std::vector<double> seconds;
  const double sent_before = bytes_sent_by_hosts();
  const auto repeat_all = [&] {
    for (int repeat = 0; repeat < job_.repeats; ++repeat) {
      seconds.push_back(time(action, times) / calls);
      if (thread_ == 0) send_heartbeat();
    }
  };
  double matmul_share = 0;
  if (matmul_) {
    const double alone = matmul_->rate_alone();
    matmul_share = matmul_->rate_during(repeat_all) / alone;
  } else {
    repeat_all();
  }
  const double sent = (bytes_sent_by_hosts() - sent_before) / (calls * job_.repeats);
  const double wrong = check(trial, call);
  if (thread_ != 0) return;
  send_record({{"trial", trial.index},
               {"seconds", seconds},
               {"iterations", iterations},
               {"wrong", wrong},
               {"sent", sent},
               {"matmul", matmul_share}});
}

double Rank::time(const Action& action, int times) {
  team_.barrier(thread_);
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < times; ++i) action();
  device_->synchronize();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  library_->check();
  return team_.max(thread_, elapsed.count());
}

int Rank::choose_iterations(const Action& call) {
  if (job_.seconds <= 0) return job_.iterations;
  for (int tried = 1;; tried *= 4) {
    const double seconds = time(call, tried);
    if (seconds >= job_.seconds / 8 || tried * 4 > job_.iterations) {
      const double fitting = std::ceil(tried * job_.seconds / seconds);
      return static_cast<int>(std::min<double>(fitting, job_.iterations));
    }
  }
}

Rank::Action Rank::capture(const Action& call, int times) {
  Action launch = device_->capture([&] {
    for (int i = 0; i < times; ++i) call();
  });
  time(launch, 1);  // So that whatever is timed or checked is a replay.
  return launch;
}

double Rank::check(const Trial& trial, const Action& call) {
  if (job_.checks == 0) return 0;
  const Action action = job_.graph_launches > 0 ? capture(call, 1) : call;
  double wrong = 0;
  for (int round = 0; round < job_.checks; ++round) {
    workspace_.fill(trial, ++shift_);
    time(action, 1);
    wrong += static_cast<double>(workspace_.count_wrong(trial, shift_));
    if (thread_ == 0) send_heartbeat();
  }
  return team_.sum(thread_, wrong);
}

double Rank::bytes_sent_by_hosts() {
  return team_.sum(thread_, job_.placements[thread_].counts_bytes ? bytes_sent() : 0);
}

}  // namespace accl::bench
