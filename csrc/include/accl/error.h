#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "accl/export.h"

namespace accl {

enum class ErrorCode : std::uint8_t {
  kInvalidArgument,  // This rank's call or setting is wrong. No data has moved.
  kUnsupported,      // The build or the machine lacks what the call needs.
  kMismatch,         // Ranks disagree about a call, or about the job at start-up.
  kPeerLost,         // A rank died, left or cannot be reached.
  kTimeout,
  kAborted,
  kSystem,    // The operating system or the CUDA driver refused something.
  kInternal,  // A broken invariant: a bug in ACCL.
};

class ACCL_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace accl
