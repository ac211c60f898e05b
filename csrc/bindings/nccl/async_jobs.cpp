#include "async_jobs.h"

#include <algorithm>
#include <future>
#include <thread>
#include <utility>

#include "errors.h"

namespace accl::nccl {
namespace {

using Series = std::vector<AsyncJob>;

bool is_awaited(const Series& series) { return std::ranges::any_of(series, &AsyncJob::blocking); }

void run_series(Series series) {
  FirstError errors;
  for (const AsyncJob& async_job : series) {
    errors.attempt([&] {
      try {
        async_job.run();
      } catch (...) {
        if (async_job.child) async_job.child->give_up(std::current_exception());
        throw;
      }
    });
    if (!async_job.blocking) async_job.comm->end_background();
  }
  series.clear();  // Lets go of the communicators before anyone hears that it is over.
  errors.rethrow();
}

std::future<void> start_series(Series series) {
  const auto shared = std::make_shared<Series>(std::move(series));
  std::packaged_task<void()> task([shared] { run_series(std::move(*shared)); });
  std::future<void> done = task.get_future();
  try {
    std::thread(std::move(task)).detach();
  } catch (...) {
    for (const AsyncJob& async_job : *shared) {
      async_job.drop(std::current_exception());
      if (!async_job.blocking) async_job.comm->end_background();
    }
    throw;
  }
  return done;
}

}  // namespace

void AsyncJob::drop(const std::exception_ptr& cause) const {
  if (child) child->give_up(cause);
  if (collective) comm->reject(*collective, cause);
}

Result run_async_jobs(std::vector<AsyncJob> async_jobs) {
  std::vector<Series> all;
  Result result = Result::kSuccess;
  for (AsyncJob& async_job : async_jobs) {
    if (!async_job.blocking) {
      async_job.comm->begin_background();
      result = Result::kInProgress;
    }
    auto series =
        std::ranges::find(all, async_job.comm, [](const Series& one) { return one[0].comm; });
    if (series == all.end()) series = all.emplace(series);
    series->push_back(std::move(async_job));
  }
  if (all.size() == 1 && is_awaited(all.front())) {
    run_series(std::move(all.front()));
    return result;
  }
  FirstError errors;
  std::vector<std::future<void>> awaited;
  for (Series& series : all) {
    errors.attempt([&] {
      const bool waits = is_awaited(series);
      std::future<void> done = start_series(std::move(series));
      if (waits) awaited.push_back(std::move(done));
    });
  }
  for (std::future<void>& done : awaited) errors.attempt([&] { done.get(); });
  errors.rethrow();
  return result;
}

}  // namespace accl::nccl
