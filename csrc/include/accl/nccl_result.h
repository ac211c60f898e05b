#pragma once

#include "accl/error.h"

namespace accl {

// The ncclResult_t that stands for an error, in the drop-in and in the network plugin. `Result` is
// the caller's mirror of that enum.
template <typename Result>
constexpr Result nccl_result_of(ErrorCode code) {
  switch (code) {
    case ErrorCode::kInvalidArgument:
      return Result::kInvalidArgument;
    case ErrorCode::kUnsupported:
    case ErrorCode::kMismatch:
      return Result::kInvalidUsage;
    case ErrorCode::kPeerLost:
    case ErrorCode::kTimeout:
    case ErrorCode::kAborted:
      return Result::kRemoteError;
    case ErrorCode::kSystem:
      return Result::kSystemError;
    case ErrorCode::kInternal:
      break;
  }
  return Result::kInternalError;
}

}  // namespace accl
