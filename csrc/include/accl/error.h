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
  // The same ranks, as the job numbers them: see Communicator::global_ranks().
  std::span<const int> global_ranks() const noexcept {
    return global_ranks_ ? std::span<const int>(*global_ranks_) : ranks();
  }
  // The same error in a group whose rank r is the job's rank `of_group[r]`.
  Error with_global_ranks(std::span<const int> of_group) const;
  // The same error in other words.
  Error reworded(const std::string& message) const;

 private:
  ErrorCode code_;
  std::shared_ptr<const std::vector<int>> ranks_;  // Copying an exception must not throw.
  std::shared_ptr<const std::vector<int>> global_ranks_;
};

}  // namespace accl
