#pragma once

#include <cstdint>
#include <vector>

#include "cuda/kernels/packet_kernel.h"
#include "plan/plan.h"
#include "plan/topology.h"

namespace accl::cuda {

// One batch of a plan's kernel steps, as the kernel reads it.
struct Script {
  std::vector<std::uint64_t> words;  // The instructions, then their operands.
  std::uint32_t instructions = 0;
  // Where each round begins, and after them `instructions`. A round ends with a signal.
  std::vector<std::uint32_t> rounds;
};

Script lower(const plan::Plan& plan, plan::Engine engine, const plan::Topology& topology);

// Of a plan that goes in packets, on one host.
Hop lower_to_hop(const plan::Plan& plan, int rank);

// Without its divisors and factors, which are 1.
Arithmetic arithmetic_of(DataType type, ReduceOp op);

}  // namespace accl::cuda
