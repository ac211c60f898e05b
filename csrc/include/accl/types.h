#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string_view>

#include "accl/error_feedback.h"
#include "accl/export.h"

namespace accl {

enum class DataType : std::uint8_t {
  kBool,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E4M3Fnuz,
  kFloat8E5M2Fnuz,
  kFloat8E8M0,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
};
inline constexpr int kDataTypeCount = static_cast<int>(DataType::kComplex128) + 1;

enum class ReduceOp : std::uint8_t {
  kSum,
  kProduct,
  kMin,
  kMax,
  kAverage,
  kPremulSum,
  kBitAnd,
  kBitOr,
  kBitXor,
};
inline constexpr int kReduceOpCount = static_cast<int>(ReduceOp::kBitXor) + 1;

// What float32 elements are rounded to while they cross the network.
enum class Compression : std::uint8_t { kNone, kFloat16, kBFloat16, kInt8 };
inline constexpr int kCompressionCount = static_cast<int>(Compression::kInt8) + 1;

enum class Collective : std::uint8_t {
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kBroadcast,
  kReduce,
  kGather,
  kScatter,
  kAllToAll,
  kBarrier,
};
inline constexpr int kCollectiveCount = static_cast<int>(Collective::kBarrier) + 1;

ACCL_API std::size_t size_of(DataType type);

// Torch's name for the type: "float32", "bfloat16", "float8_e4m3fn".
ACCL_API std::string_view name_of(DataType type);
// "sum", "prod", "min", "max", "avg", "premul_sum", "band", "bor" or "bxor".
ACCL_API std::string_view name_of(ReduceOp op);
// "none", "fp16", "bf16" or "int8".
ACCL_API std::string_view name_of(Compression compression);
// The name of the Communicator method: "all_reduce".
ACCL_API std::string_view name_of(Collective collective);

// Whether `op` has a meaning for `type`. On bool, sum and max are "or", product and min "and".
ACCL_API bool supports(DataType type, ReduceOp op);

// Holds every double and every 64-bit integer exactly.
using Factor = long double;
static_assert(std::numeric_limits<Factor>::digits >= 64);

struct Reduction {
  ReduceOp op = ReduceOp::kSum;
  // What kPremulSum multiplies this rank's input by. It may differ between ranks. For integer
  // types it must be a whole number that fits in 64 bits, signed or not.
  Factor factor = 1;
  // For kAverage of integers: the sum overflows as kSum's does, and is then divided, which is
  // NCCL's rule. It must be the same on all ranks.
  bool wraps = false;
  // Allows a loss of precision, for a half or a quarter of the bytes between hosts. Only all_reduce
  // and reduce_scatter use it, when they sum or average float32. It must be the same on all ranks.
  Compression compression = Compression::kNone;
  // Carries what the compression loses into the next call that is given the same one.
  std::shared_ptr<ErrorFeedback> feedback = nullptr;
};

inline constexpr int kHostMemory = -1;

// Contiguous elements, at any alignment.
struct Buffer {
  void* data = nullptr;
  std::size_t count = 0;
  DataType type = DataType::kUInt8;
  int device = kHostMemory;  // A CUDA device's ordinal, or kHostMemory.

  std::size_t bytes() const { return count * size_of(type); }
};

}  // namespace accl
