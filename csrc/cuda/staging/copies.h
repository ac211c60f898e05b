#pragma once

#include <optional>
#include <span>

#include "cuda/kernels/device.h"
#include "cuda/kernels/relay_kernel.h"
#include "cuda/staging/stream_launcher.h"

// The two ways in which the caller's thread puts a call's copies on a stream.
namespace accl::cuda {

// For the copy engines, which idle for microseconds between two copies. So evenly spaced ones
// become one, and others a batch where CUDA allows it. No copy may depend on another.
void enqueue_copies(std::span<const Copy> copies, CUstream stream, bool captured);

// In their place, for the copies that come in to a call with an addend.
void enqueue_folds(const Device& device, const Program& program, std::span<const Copy> copies,
                   CUstream stream);

// For a call whose only slice is `slice`, but for the sync flags and the timeout. None if the stage
// kernel would be quicker.
std::optional<RelayArguments> relay_arguments(const Program& program, const SliceCopies& slice);

}  // namespace accl::cuda
