#include "team.h"

#include <algorithm>
#include <numeric>
#include <thread>

namespace accl::bench {

Team::Team(const Job& job) : job_(job), arrived_(job.threads()), values_(job.placements.size()) {}

void Team::join(int thread) {
  meet(thread, [&] {
    if (job_.processes == 1) return;
    processes_.emplace(UniqueId::derive(job_.rendezvous, job_.address, job_.port), job_.process,
                       job_.processes, Config{.name = "bench processes"});
  });
}

void Team::leave(int thread) {
  meet(thread, [&] { processes_.reset(); });
}

void Team::share(int thread, std::span<std::byte> bytes) {
  meet(thread, [&] {
    shared_ = bytes;
    const Buffer buffer{bytes.data(), bytes.size()};
    if (processes_) processes_->broadcast(buffer, buffer, 0);
  });
  if (thread != 0) std::ranges::copy(shared_, bytes.begin());
  barrier(thread);
}

double Team::combine(int thread, double value, ReduceOp op) {
  values_[thread] = value;
  meet(thread, [&] {
    result_ = op == ReduceOp::kMax ? std::ranges::max(values_)
                                   : std::accumulate(values_.begin(), values_.end(), 0.0);
    const Buffer buffer{&result_, 1, DataType::kFloat64};
    if (processes_) processes_->all_reduce(buffer, buffer, {op});
  });
  return result_;
}

void Team::meet(int thread, const std::function<void()>& task) {
  // Early threads sleep, so as not to take a core from a rank that is still being timed. Waking
  // takes longer than a small collective, so they then meet again, spinning.
  arrived_.arrive_and_wait();
  if (thread == 0) task();
  const std::uint64_t threads = values_.size();
  const std::uint64_t everyone = (released_.fetch_add(1) / threads + 1) * threads;
  while (released_.load() < everyone) std::this_thread::yield();
}

}  // namespace accl::bench
