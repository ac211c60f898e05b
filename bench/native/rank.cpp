#include "rank.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>
#include <nlohmann/json.hpp>
#include <vector>

#include "netns.h"
#include "record.h"

namespace accl::bench {
namespace {

std::vector<std::unique_ptr<Device>> make_devices(int gpu, int count) {
  std::vector<std::unique_ptr<Device>> devices(count);
  for (auto& one : devices) one = gpu == kHostMemory ? make_host_device() : make_cuda_device(gpu);
  return devices;
}

std::vector<Workspace> make_workspaces(const Job& job, int thread,
                                       std::span<const std::unique_ptr<Device>> devices) {
  std::vector<Workspace> workspaces;
  for (const auto& device : devices) {
    for (int call = 0; call < job.grouped; ++call) workspaces.emplace_back(job, thread, *device);
  }
  return workspaces;
}

}  // namespace

Rank::Rank(const Job& job, int thread, Team& team, const Connect& connect)
    : job_(job),
      thread_(thread),
      team_(team),
      devices_(make_devices(job.placements[thread].gpu, job.streams)),
      workspaces_(make_workspaces(job, thread, devices_)),
      matmul_(thread == 0 && !job.cublas.empty()
                  ? std::make_unique<Matmul>(job.cublas, job.placements[thread].gpu)
                  : nullptr),
      library_(connect(team, thread)) {
  for (const Workspace& workspace : workspaces_) {
    if (!job.registered) break;
    for (const Buffer& buffer : workspace.allocations()) library_->register_buffer(buffer);
  }
  team_.barrier(thread_);
}

void Rank::measure(const Trial& trial) {
  std::deque<Arguments> arguments;
  std::vector<Action> each;
  for (Workspace& workspace : workspaces_) {
    each.push_back(library_->bind(arguments.emplace_back(workspace.arguments(trial))));
    workspace.fill(trial, ++shift_);
  }
  const Action all = [&] {
    for (const Action& one : each) one();
  };
  const Action call = job_.grouped > 1 ? [&] { library_->group(all); } : all;
  time(call, job_.warmups);

  const int iterations = choose_iterations(call);
  const bool graphed = job_.graph_launches > 0;
  const Action action = graphed ? capture(call, iterations) : call;
  const int times = graphed ? job_.graph_launches : iterations;
  const double calls = 1.0 * times * (graphed ? iterations : 1) * job_.grouped * job_.streams;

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
  for (const auto& device : devices_) device->synchronize();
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
  Action launch = devices_.front()->capture([&] {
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
    std::size_t shift = shift_;
    for (Workspace& workspace : workspaces_) workspace.fill(trial, ++shift_);
    time(action, 1);
    for (Workspace& workspace : workspaces_)
      wrong += static_cast<double>(workspace.count_wrong(trial, ++shift));
    if (thread_ == 0) send_heartbeat();
  }
  return team_.sum(thread_, wrong);
}

double Rank::bytes_sent_by_hosts() {
  return team_.sum(thread_, job_.placements[thread_].counts_bytes ? bytes_sent() : 0);
}

}  // namespace accl::bench
