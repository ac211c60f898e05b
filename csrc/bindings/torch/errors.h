#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <span>
#include <string>
#include <utility>

#include "abort_hooks.h"
#include "accl/error.h"

namespace accl::torch_adapter {

// Reaches Python as torch.distributed.DistBackendError.
[[noreturn]] inline void throw_backend_error(const std::string& message) {
  C10_THROW_ERROR(DistBackendError, "ACCL: " + message);
}

// The same, with the ranks at fault, which Python finds in the error's attribute `ranks`.
class BlamingError : public c10::DistBackendError {
 public:
  explicit BlamingError(const accl::Error& cause, const std::string& preamble = "")
      : c10::DistBackendError({__func__, __FILE__, __LINE__},
                              "ACCL: " + preamble + cause.what() + advice(cause)),
        cause_(cause) {}

  const accl::Error& cause() const { return cause_; }
  std::span<const int> ranks() const { return cause_.ranks(); }

 private:
  static const char* advice(const accl::Error& cause) {
    return cause.code() == ErrorCode::kTimeout
               ? ". If a rank is only slow, set a longer timeout on the group or the call"
               : "";
  }

  accl::Error cause_;
};

// Runs `body`, turning ACCL's errors into torch's. Others, such as KeyboardInterrupt, pass through.
template <typename Body>
decltype(auto) with_torch_errors(Body&& body) {
  try {
    return std::forward<Body>(body)();
  } catch (const Error& error) {
    await_abort_hooks();
    throw BlamingError(error);
  }
}

inline std::exception_ptr to_torch_error(const std::exception_ptr& error) {
  if (!error) return nullptr;
  try {
    with_torch_errors([&] { std::rethrow_exception(error); });
  } catch (...) {
    return std::current_exception();
  }
  return error;
}

inline bool is_timeout(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const Error& cause) {
    return cause.code() == ErrorCode::kTimeout;
  } catch (...) {
    return false;
  }
}

}  // namespace accl::torch_adapter
