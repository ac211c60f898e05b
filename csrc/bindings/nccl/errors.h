#pragma once

#include <exception>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "abi.h"

namespace accl::nccl {

// An error of the adapter's own, with the code that NCCL gives for it.
class Failure : public std::runtime_error {
 public:
  Failure(Result result, const std::string& message)
      : std::runtime_error(message), result_(result) {}

  Result result() const noexcept { return result_; }

 private:
  Result result_;
};

template <typename... Parts>
[[noreturn]] void fail(Result result, const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw Failure(result, text.str());
}

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(Result::kInvalidArgument, parts...);
}

template <typename Value>
Value* non_null(Value* pointer, const char* role) {
  if (pointer == nullptr) refuse(role, " is a null pointer");
  return pointer;
}

void check_rank(int rank, int size, const char* role);

std::string message_of(const std::exception_ptr& error);
// Keeps the error's message for ncclGetLastError, and returns its code.
Result report(const char* function, const std::exception_ptr& error) noexcept;
// Prints on standard error, unless ACCL_LOG is none.
void warn(std::string_view message) noexcept;

// The C boundary. `body` returns nothing for success, or a Result.
template <typename Body>
Result guarded(const char* function, const Body& body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return Result::kSuccess;
    } else {
      return body();
    }
  } catch (...) {
    return report(function, std::current_exception());
  }
}

// Lets independent steps all run, and keeps the first error among them.
class FirstError {
 public:
  template <typename Step>
  void attempt(const Step& step) {
    try {
      step();
    } catch (...) {
      if (!error_) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::exception_ptr error_;
};

}  // namespace accl::nccl
