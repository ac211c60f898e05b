#include "group.h"

#include <memory>
#include <utility>
#include <vector>

#include "launch.h"

namespace accl::nccl {
namespace {

struct OpenGroup {
  int depth = 0;
  std::vector<Call> calls;
  std::vector<AsyncJob> async_jobs;
  std::exception_ptr error;
};

// Owned, yet plain: a program's own destructors may open a group after the thread's have run.
thread_local OpenGroup* open_group = nullptr;

// Returns the group if this was its outermost end.
std::unique_ptr<OpenGroup> end_group() {
  if (open_group == nullptr) {
    fail(Result::kInvalidUsage, "this thread has no group open: ncclGroupStart must come first");
  }
  if (--open_group->depth != 0) return nullptr;
  return std::unique_ptr<OpenGroup>(std::exchange(open_group, nullptr));
}

}  // namespace

bool group::is_open() { return open_group != nullptr; }

void group::submit(Call call) {
  if (is_open()) {
    open_group->calls.push_back(std::move(call));
  } else {
    call.run();
  }
}

Result group::submit(std::vector<AsyncJob> async_jobs) {
  if (!is_open()) return run_async_jobs(std::move(async_jobs));
  for (AsyncJob& async_job : async_jobs) open_group->async_jobs.push_back(std::move(async_job));
  return Result::kSuccess;
}

void group::spoil(const std::exception_ptr& error) noexcept {
  if (is_open() && !open_group->error) open_group->error = error;
}

Result ncclGroupStart() {
  return guarded(__func__, [] {
    if (open_group == nullptr) open_group = new OpenGroup;
    ++open_group->depth;
  });
}

Result ncclGroupEnd() {
  return guarded(__func__, [] {
    const std::unique_ptr<OpenGroup> ended = end_group();
    if (!ended) return Result::kSuccess;
    if (ended->error) {
      for (const Call& call : ended->calls) {
        if (call.collective) call.comm->reject(*call.collective, ended->error);
      }
    }
    try {
      if (ended->error) std::rethrow_exception(ended->error);
      launch(std::move(ended->calls));
    } catch (...) {
      for (const AsyncJob& async_job : ended->async_jobs) async_job.drop(std::current_exception());
      throw;
    }
    return run_async_jobs(std::move(ended->async_jobs));
  });
}

// Still ends the group, so that the program can go on.
Result ncclGroupSimulateEnd(void* /*estimate*/) {
  return guarded(__func__, [] {
    const auto error =
        std::make_exception_ptr(Failure(Result::kInvalidUsage, "ACCL does not implement this"));
    if (const std::unique_ptr<OpenGroup> ended = end_group()) {
      for (const AsyncJob& async_job : ended->async_jobs) async_job.drop(error);
    }
    group::spoil(error);
    std::rethrow_exception(error);
  });
}

ACCL_SECOND_NAME(ncclGroupStart);
ACCL_SECOND_NAME(ncclGroupEnd);
ACCL_SECOND_NAME(ncclGroupSimulateEnd);

}  // namespace accl::nccl
