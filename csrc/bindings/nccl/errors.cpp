#include "errors.h"

#include <strings.h>

#include <array>
#include <cstdio>
#include <mutex>

#include "accl/error.h"
#include "accl/info.h"
#include "accl/nccl_result.h"
#include "cuda_loader.h"

namespace accl::nccl {
namespace {

// Has no destructor, since programs call us from theirs.
using Message = std::array<char, 4096>;

std::mutex latest_mutex;
Message latest_in_process;
thread_local Message latest_on_thread;

Result result_of(const std::exception_ptr& error) noexcept {
  try {
    std::rethrow_exception(error);
  } catch (const Failure& failure) {
    return failure.result();
  } catch (const cuda::loader::CallFailed&) {
    return Result::kCudaError;
  } catch (const Error& core) {
    return nccl_result_of<Result>(core.code());
  } catch (...) {
    return Result::kSystemError;  // Out of memory or of threads.
  }
}

bool prints_errors() {
  const std::string level = setting("NCCL_DEBUG");
  return !level.empty() && strcasecmp(level.c_str(), "version") != 0;
}

}  // namespace

void check_rank(int rank, int size, const char* role) {
  if (rank < 0 || rank >= size) {
    refuse(role, " ", rank, " is out of range: the communicator has ranks 0 to ", size - 1);
  }
}

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    return known.what();
  } catch (...) {
    return "an unknown exception";
  }
}

Result report(const char* function, const std::exception_ptr& error) noexcept {
  try {
    Message message{};
    (void)std::snprintf(message.data(), message.size(), "%s: %s", function,
                        message_of(error).c_str());
    // A program may poll a failed communicator.
    const bool is_news = message != latest_on_thread;
    latest_on_thread = message;
    {
      const std::scoped_lock lock(latest_mutex);
      latest_in_process = message;
    }
    if (is_news && prints_errors()) warn(message.data());
  } catch (...) {  // NOLINT(bugprone-empty-catch): the code still gets through.
  }
  return result_of(error);
}

void warn(std::string_view message) noexcept {
  try {
    if (setting("ACCL_LOG") == "none") return;
    (void)std::fputs(("ACCL warning: " + std::string(message) + "\n").c_str(), stderr);
  } catch (...) {  // NOLINT(bugprone-empty-catch): a bad setting is reported at start-up.
  }
}

const char* ncclGetErrorString(Result result) {
  switch (result) {
    case Result::kSuccess:
      return "no error";
    case Result::kCudaError:
      return "CUDA error (ncclGetLastError or NCCL_DEBUG=WARN gives the cause)";
    case Result::kSystemError:
      return "system error (ncclGetLastError or NCCL_DEBUG=WARN gives the cause)";
    case Result::kInternalError:
      return "internal error, which is a bug in ACCL";
    case Result::kInvalidArgument:
      return "invalid argument (ncclGetLastError or NCCL_DEBUG=WARN gives the cause)";
    case Result::kInvalidUsage:
      return "invalid usage (ncclGetLastError or NCCL_DEBUG=WARN gives the cause)";
    case Result::kRemoteError:
      return "remote error: a rank has died, aborted or cannot be reached";
    case Result::kInProgress:
      return "operation in progress";
  }
  return "unknown result code";
}

// As in NCCL, the communicator plays no part: an error need not have one.
const char* ncclGetLastError(Handle /*comm*/) {
  if (latest_on_thread[0] != '\0') return latest_on_thread.data();
  thread_local Message copy;
  const std::scoped_lock lock(latest_mutex);
  copy = latest_in_process;
  return copy.data();
}

ACCL_SECOND_NAME(ncclGetErrorString);
ACCL_SECOND_NAME(ncclGetLastError);

}  // namespace accl::nccl
