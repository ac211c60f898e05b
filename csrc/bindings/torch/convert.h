#pragma once

#include <ATen/core/Tensor.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "accl/types.h"

// Torch's values in ACCL's terms. Everything here throws c10::Error for what has no counterpart.
namespace accl::torch_adapter {

// Throws unless `tensor` is a dense tensor with memory behind it, on the CPU or a CUDA device.
void check_tensor(const at::Tensor& tensor);

// Whether the tensor's memory holds its values as they are, in row-major order with no gaps.
bool is_plain(const at::Tensor& tensor);

// `tensor` must be plain. Types with no arithmetic (bits8, float4) become unsigned integers.
Buffer to_buffer(const at::Tensor& tensor);

struct TorchReduction {
  Reduction reduction;
  // PREMUL_SUM's factor, if it and the data are on a GPU. Reading it would stall the stream, and
  // a graph must see its value at each replay, so the adapter multiplies by it on the stream.
  at::Tensor device_factor;
};

TorchReduction to_reduction(const c10d::ReduceOp& op, const at::Tensor& data);

}  // namespace accl::torch_adapter
