#include "base/types.h"

#include <array>

#include "base/error.h"

namespace accl {
namespace {

struct TypeRow {
  std::string_view name;
  std::size_t size;
  TypeKind kind;
};

constexpr std::array<TypeRow, kDataTypeCount> kTypes{{
    {"bool", 1, TypeKind::kBool},
    {"int8", 1, TypeKind::kInteger},
    {"uint8", 1, TypeKind::kInteger},
    {"int16", 2, TypeKind::kInteger},
    {"uint16", 2, TypeKind::kInteger},
    {"int32", 4, TypeKind::kInteger},
    {"uint32", 4, TypeKind::kInteger},
    {"int64", 8, TypeKind::kInteger},
    {"uint64", 8, TypeKind::kInteger},
    {"float8_e4m3fn", 1, TypeKind::kFloat},
    {"float8_e5m2", 1, TypeKind::kFloat},
    {"float8_e4m3fnuz", 1, TypeKind::kFloat},
    {"float8_e5m2fnuz", 1, TypeKind::kFloat},
    {"float8_e8m0fnu", 1, TypeKind::kFloat},
    {"float16", 2, TypeKind::kFloat},
    {"bfloat16", 2, TypeKind::kFloat},
    {"float32", 4, TypeKind::kFloat},
    {"float64", 8, TypeKind::kFloat},
    {"complex32", 4, TypeKind::kComplex},
    {"complex64", 8, TypeKind::kComplex},
    {"complex128", 16, TypeKind::kComplex},
}};

constexpr std::array<std::string_view, kReduceOpCount> kOps{
    "sum", "prod", "min", "max", "avg", "premul_sum", "band", "bor", "bxor"};

constexpr std::array<std::string_view, kCollectiveCount> kCollectives{
    "all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce",
    "gather",     "scatter",    "all_to_all",     "barrier"};

template <typename Table, typename Enum>
const auto& row(const Table& table, Enum value, const char* what) {
  const auto index = static_cast<std::size_t>(value);
  if (index >= table.size()) fail(ErrorCode::kInvalidArgument, index, " is not ", what);
  return table[index];
}

const TypeRow& row(DataType type) { return row(kTypes, type, "a data type"); }

}  // namespace

std::size_t size_of(DataType type) { return row(type).size; }
TypeKind kind_of(DataType type) { return row(type).kind; }
std::string_view name_of(DataType type) { return row(type).name; }
std::string_view name_of(ReduceOp op) { return row(kOps, op, "a reduction op"); }
std::string_view name_of(Compression compression) {
  constexpr std::array<std::string_view, kCompressionCount> kNames{"none", "fp16", "bf16", "int8"};
  return row(kNames, compression, "a compression");
}
std::string_view name_of(Collective collective) {
  return row(kCollectives, collective, "a collective");
}

bool supports(DataType type, ReduceOp op) {
  const TypeKind kind = kind_of(type);
  switch (op) {
    case ReduceOp::kSum:
    case ReduceOp::kProduct:
      return true;
    case ReduceOp::kMin:
    case ReduceOp::kMax:
      return kind != TypeKind::kComplex;
    case ReduceOp::kAverage:
    case ReduceOp::kPremulSum:
      return kind != TypeKind::kBool;
    case ReduceOp::kBitAnd:
    case ReduceOp::kBitOr:
    case ReduceOp::kBitXor:
      return kind == TypeKind::kBool || kind == TypeKind::kInteger;
  }
  return false;
}

bool rounds_each_hop(DataType type) {
  return type == DataType::kComplex32 || (kind_of(type) == TypeKind::kFloat && size_of(type) < 4);
}

bool is_rooted(Collective collective) {
  return collective == Collective::kBroadcast || collective == Collective::kReduce ||
         collective == Collective::kGather || collective == Collective::kScatter;
}

bool has_blocks(Collective collective) {
  return collective == Collective::kAllGather || collective == Collective::kReduceScatter;
}

bool is_reduction(Collective collective) {
  return collective == Collective::kAllReduce || collective == Collective::kReduceScatter ||
         collective == Collective::kReduce;
}

}  // namespace accl
