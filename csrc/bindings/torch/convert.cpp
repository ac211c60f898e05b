#include "convert.h"

#include <cmath>
#include <cstdint>
#include <optional>

namespace accl::torch_adapter {
namespace {

std::optional<DataType> numeric_type(at::ScalarType type) {
  switch (type) {
    case at::kBool:
      return DataType::kBool;
    case at::kChar:
      return DataType::kInt8;
    case at::kByte:
      return DataType::kUInt8;
    case at::kShort:
      return DataType::kInt16;
    case at::kUInt16:
      return DataType::kUInt16;
    case at::kInt:
      return DataType::kInt32;
    case at::kUInt32:
      return DataType::kUInt32;
    case at::kLong:
      return DataType::kInt64;
    case at::kUInt64:
      return DataType::kUInt64;
    case at::kFloat8_e4m3fn:
      return DataType::kFloat8E4M3;
    case at::kFloat8_e5m2:
      return DataType::kFloat8E5M2;
    case at::kFloat8_e4m3fnuz:
      return DataType::kFloat8E4M3Fnuz;
    case at::kFloat8_e5m2fnuz:
      return DataType::kFloat8E5M2Fnuz;
    case at::kFloat8_e8m0fnu:
      return DataType::kFloat8E8M0;
    case at::kHalf:
      return DataType::kFloat16;
    case at::kBFloat16:
      return DataType::kBFloat16;
    case at::kFloat:
      return DataType::kFloat32;
    case at::kDouble:
      return DataType::kFloat64;
    case at::kComplexHalf:
      return DataType::kComplex32;
    case at::kComplexFloat:
      return DataType::kComplex64;
    case at::kComplexDouble:
      return DataType::kComplex128;
    default:
      return std::nullopt;
  }
}

DataType storage_type(const at::Tensor& tensor) {
  if (const auto type = numeric_type(tensor.scalar_type())) return *type;
  const auto bytes = tensor.element_size();
  TORCH_CHECK(bytes <= 2, "tensors of type ", tensor.scalar_type(), " are not supported");
  return bytes == 1 ? DataType::kUInt8 : DataType::kUInt16;
}

ReduceOp to_op(c10d::ReduceOp::RedOpType op) {
  switch (op) {
    case c10d::ReduceOp::SUM:
      return ReduceOp::kSum;
    case c10d::ReduceOp::AVG:
      return ReduceOp::kAverage;
    case c10d::ReduceOp::PRODUCT:
      return ReduceOp::kProduct;
    case c10d::ReduceOp::MIN:
      return ReduceOp::kMin;
    case c10d::ReduceOp::MAX:
      return ReduceOp::kMax;
    case c10d::ReduceOp::BAND:
      return ReduceOp::kBitAnd;
    case c10d::ReduceOp::BOR:
      return ReduceOp::kBitOr;
    case c10d::ReduceOp::BXOR:
      return ReduceOp::kBitXor;
    case c10d::ReduceOp::PREMUL_SUM:
      return ReduceOp::kPremulSum;
    default:
      TORCH_CHECK(false, "reduction number ", static_cast<int>(op), " is not supported");
  }
}

Factor exact_value(const at::Tensor& scalar) {
  if (scalar.scalar_type() == at::kLong) return scalar.item<std::int64_t>();
  if (scalar.scalar_type() == at::kUInt64) return scalar.item().toUInt64();
  return scalar.item<double>();
}

}  // namespace

void check_tensor(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), "a tensor is missing");
  TORCH_CHECK(tensor.is_cpu() || tensor.is_cuda(), "tensors must be on the CPU or a CUDA device, ",
              "not on ", tensor.device());
  TORCH_CHECK(tensor.layout() == at::kStrided, "this call takes dense tensors, not layout ",
              tensor.layout(), "; only all_reduce takes a sparse (COO) tensor");
  TORCH_CHECK(!tensor.is_nested() && !tensor.is_quantized(),
              "nested and quantized tensors are not supported; pass the values that they hold");
  // FSDP frees parameters by resizing their storage to nothing, and leaves their shape.
  TORCH_CHECK(tensor.numel() == 0 || (tensor.has_storage() && tensor.storage().nbytes() > 0),
              "a tensor of shape ", tensor.sizes(), " has no memory: its storage was freed");
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

Buffer to_buffer(const at::Tensor& tensor) {
  return {.data = tensor.data_ptr(),
          .count = static_cast<std::size_t>(tensor.numel()),
          .type = storage_type(tensor),
          .device = tensor.is_cuda() ? static_cast<int>(tensor.get_device()) : kHostMemory};
}

TorchReduction to_reduction(const c10d::ReduceOp& op, const at::Tensor& data) {
  const std::optional<DataType> type = numeric_type(data.scalar_type());
  TORCH_CHECK(type, "tensors of type ", data.scalar_type(), " can be moved, but not reduced");
  TorchReduction result{.reduction = {.op = to_op(op.op_)}, .device_factor = {}};
  TORCH_CHECK(supports(*type, result.reduction.op), name_of(result.reduction.op),
              " has no meaning for ", name_of(*type));
  if (result.reduction.op != ReduceOp::kPremulSum) return result;

  TORCH_CHECK(op.supplement_, "PREMUL_SUM needs a factor");
  // The only kind of supplement that there is. Its type information is not exported.
  const auto& factor = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  const at::Tensor& tensor = factor.tensor_factor;
  if (!tensor.defined()) {
    // Torch has made a double of the caller's number, which may have been another.
    TORCH_CHECK(!at::isIntegralType(data.scalar_type(), /*includeBool=*/false) ||
                    std::abs(factor.double_factor) < 0x1p53,
                "torch rounds a PREMUL_SUM factor of 2^53 or more; pass it as an int64 tensor");
    result.reduction.factor = factor.double_factor;
  } else if (tensor.is_cuda() && tensor.device() == data.device() && data.is_floating_point()) {
    TORCH_CHECK(!tensor.is_complex(), "PREMUL_SUM needs a real factor");
    result.device_factor = tensor;
  } else {
    result.reduction.factor = exact_value(tensor);
  }
  return result;
}

}  // namespace accl::torch_adapter
