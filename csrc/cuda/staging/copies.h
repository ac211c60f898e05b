#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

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

// All of a call's copies, for one kernel.
class Relay {
 public:
  Relay(const Program& program, std::uint64_t sync_flags, std::uint64_t timeout_ns);

  // False if the call has turned out to be too large for it.
  bool add(const SliceCopies& slice);
  void launch(const Device& device, CUstream stream) const;

 private:
  bool add(std::span<const Copy> batch);

  std::uint64_t ring_shift_;
  RelayArguments<kMostRelayCopies> arguments_{};
  std::size_t batches_ = 0;
  std::array<std::size_t, 3> bytes_{};  // By Copy::Way.
};

}  // namespace accl::cuda
