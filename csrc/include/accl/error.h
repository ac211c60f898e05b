#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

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
  Error(ErrorCode code, const std::string& message, std::vector<int> ranks);

  ErrorCode code() const noexcept { return code_; }
  // The group's ranks that are at fault, sorted: those that died, froze, never called, aborted, or
  // differ from the majority. Empty if no rank is known to be.
  std::span<const int> ranks() const noexcept {
    return ranks_ ? std::span<const int>(*ranks_) : std::span<const int>();
  }
  // The same error in other words.
  Error reworded(const std::string& message) const;

 private:
  ErrorCode code_;
  std::shared_ptr<const std::vector<int>> ranks_;  // Copying an exception must not throw.
};

}  // namespace accl
