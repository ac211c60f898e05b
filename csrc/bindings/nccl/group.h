#pragma once

#include <exception>

#include "async_jobs.h"
#include "call.h"
#include "errors.h"

// What a thread has called between ncclGroupStart and ncclGroupEnd.
namespace accl::nccl::group {

bool is_open();
// These run their argument now, unless a group is open.
void submit(Call call);
Result submit(std::vector<AsyncJob> async_jobs);
// Has the open group, if any, end with this error and run nothing.
void spoil(const std::exception_ptr& error) noexcept;

// The C boundary of a function that may be part of a group.
template <typename Body>
Result member(const char* function, const Body& body) noexcept {
  return guarded(function, [&] {
    try {
      return body();
    } catch (...) {
      spoil(std::current_exception());
      throw;
    }
  });
}

}  // namespace accl::nccl::group
