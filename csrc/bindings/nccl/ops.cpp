#include "ops.h"

#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "errors.h"

namespace accl::nccl {
namespace {

// In the order of Type and of Op.
constexpr std::array kTypes{DataType::kInt8,     DataType::kUInt8,      DataType::kInt32,
                            DataType::kUInt32,   DataType::kInt64,      DataType::kUInt64,
                            DataType::kFloat16,  DataType::kFloat32,    DataType::kFloat64,
                            DataType::kBFloat16, DataType::kFloat8E4M3, DataType::kFloat8E5M2};
constexpr std::array kOps{ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMax, ReduceOp::kMin,
                          ReduceOp::kAverage};

template <typename Value>
Value load(const void* address) {
  Value value{};
  std::memcpy(&value, address, sizeof value);
  return value;
}

// A narrow float. One with no infinity spends its top exponent on numbers, but for a single NaN.
double decode(unsigned bits, int exponent_bits, int fraction_bits, bool has_infinity) {
  const unsigned one = 1U << fraction_bits;
  const unsigned fraction = bits % one;
  const int top = (1 << exponent_bits) - 1;
  const int exponent = static_cast<int>(bits / one) & top;
  const double sign = (bits >> (exponent_bits + fraction_bits)) != 0 ? -1 : 1;
  if (exponent == top && (has_infinity || fraction == one - 1)) {
    using Limits = std::numeric_limits<double>;
    return fraction == 0 ? sign * Limits::infinity() : Limits::quiet_NaN();
  }
  const int scale = 1 - (top / 2) - fraction_bits;
  return sign * (exponent == 0 ? std::ldexp(fraction, scale)
                               : std::ldexp(one + fraction, scale + exponent - 1));
}

}  // namespace

DataType core_type(Type type) {
  const auto index = static_cast<std::size_t>(type);
  if (index >= kTypes.size()) refuse(static_cast<int>(type), " is not a data type");
  return kTypes[index];
}

Factor factor_at(const void* scalar, DataType type) {
  switch (type) {
    // Products wrap, so an integer's sign makes no difference.
    case DataType::kInt8:
    case DataType::kUInt8:
      return load<std::uint8_t>(scalar);
    case DataType::kInt32:
    case DataType::kUInt32:
      return load<std::int32_t>(scalar);
    case DataType::kInt64:
    case DataType::kUInt64:
      return load<std::int64_t>(scalar);
    case DataType::kFloat8E4M3:
      return decode(load<std::uint8_t>(scalar), 4, 3, false);
    case DataType::kFloat8E5M2:
      return decode(load<std::uint8_t>(scalar), 5, 2, true);
    case DataType::kFloat16:
      return decode(load<std::uint16_t>(scalar), 5, 10, true);
    case DataType::kBFloat16:
      return decode(load<std::uint16_t>(scalar), 8, 7, true);
    case DataType::kFloat32:
      return load<float>(scalar);
    case DataType::kFloat64:
      return load<double>(scalar);
    default:
      fail(Result::kInternalError, "ACCL bug: NCCL has no ", name_of(type));
  }
}

Op Ops::create(const void* scalar, DataType type, Residence residence) {
  Fold fold{.reduction = {.op = ReduceOp::kPremulSum}};
  if (residence == Residence::kHostImmediate) {
    fold.reduction.factor = factor_at(scalar, type);
  } else if (residence == Residence::kDevice) {
    fold.late_factor = scalar;
  } else {
    refuse(static_cast<int>(residence), " is not a scalar residence");
  }
  // Numbered across the process, so that a stale op or another communicator's is noticed.
  static std::atomic<unsigned> serial;
  const std::scoped_lock lock(mutex_);
  for (;;) {
    const auto op = static_cast<Op>(static_cast<int>(Op::kFirstCreated) + (serial++ % (1U << 30)));
    if (created_.try_emplace(op, Created{type, fold}).second) return op;
  }
}

void Ops::destroy(Op op) {
  const std::scoped_lock lock(mutex_);
  if (created_.erase(op) == 0) {
    refuse(static_cast<int>(op), " is not an op that this communicator has created");
  }
}

Fold Ops::find(Op op, DataType type) const {
  if (const auto index = static_cast<std::size_t>(op); index < kOps.size()) {
    return {.reduction = {.op = kOps[index], .wraps = true}};
  }
  const std::scoped_lock lock(mutex_);
  const auto found = created_.find(op);
  if (found == created_.end()) {
    refuse(static_cast<int>(op), " is not a reduction op of this communicator");
  }
  if (found->second.type != type) {
    refuse("the op was created for ", name_of(found->second.type), ", but the data is ",
           name_of(type));
  }
  return found->second.fold;
}

}  // namespace accl::nccl
