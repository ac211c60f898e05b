#pragma once

#include <span>
#include <vector>

#include "accl/communicator.h"
#include "cuda/staging/stream_launcher.h"

// ACCL_GPUDIRECT: pieces of CUDA transfers go between the NIC and slots on the GPU, in place of
// pinned ones. Each end of a transfer decides for itself.
namespace accl::runtime {

// GPU memory that RDMA reaches, which is dealt out to the first few channels for transfers.
struct GpuDirect {
  static constexpr cuda::PeerLayout kLayout{.slot_bytes = 32 * kMiB};

  // Null if there is no such memory left on that device.
  std::byte* take(int on_device, std::size_t bytes);

  int device = 0;
  std::unique_ptr<cuda::PeerMemory> memory;
  std::size_t taken = 0;
};

// Checks the memory with data. Nothing if it is not wanted, or does not work.
std::optional<GpuDirect> set_up_gpu_direct(const ExecContext& context,
                                           cuda::StreamLauncher& launcher, int device);

}  // namespace accl::runtime
