#pragma once

#include <cstddef>
#include <cstdint>

// What every version of NCCL's network plugin ABI has in common. The headers in this folder mirror
// layouts that NCCL has released, so they never change: a new version gets a new header.
namespace accl::plugin::abi {

// NOLINTBEGIN(performance-enum-size): these are C enums.
enum class Result : int {
  kSuccess = 0,
  kSystemError = 2,
  kInternalError = 3,
  kInvalidArgument = 4,
  kInvalidUsage = 5,
  kRemoteError = 6,
};
enum class LogLevel : int { kWarn = 2, kInfo = 3 };
enum class Offload : int { kNone = 0 };
// NOLINTEND(performance-enum-size)

inline constexpr unsigned long kLogInit = 0x1;
inline constexpr unsigned long kLogNet = 0x10;
inline constexpr unsigned long kLogAll = ~0UL;

inline constexpr int kHostMemory = 0x1;
inline constexpr std::size_t kHandleBytes = 128;
inline constexpr std::size_t kRequestsPerComm = 32;

using Logger = void (*)(LogLevel level, unsigned long subsystems, const char* file, int line,
                        const char* format, ...);
using Profiler = Result (*)(void** event, int type, void* parent, std::int64_t plugin, void* data);

// For plugins whose GPU code takes part in transfers.
struct OffloadHandle;

// The devices that a fused device is made of.
template <std::size_t Most>
struct Parts {
  int count;
  int devices[Most];
};

}  // namespace accl::plugin::abi
