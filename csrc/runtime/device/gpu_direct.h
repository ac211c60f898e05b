#pragma once

#include <span>
#include <vector>

#include "accl/communicator.h"
#include "cuda/staging/stream_launcher.h"

// ACCL_GPUDIRECT: pieces of CUDA transfers go between the NIC and the rank's GPU slots, in place of
// its pinned ones. Each end of a transfer decides for itself. For callers' threads, with the
// launcher.

#include "runtime/exec/context.h"

namespace accl::runtime {

struct DirectRing {
  std::byte* start = nullptr;  // Laid out as the pinned ring is.
  std::vector<int> peers;      // The ranks whose links can carry it.
};

// Checks the slots with data, so it must come before any call uses them.
// Returns whether they may be used.
bool set_up_gpu_direct(const ExecContext& context, cuda::StreamLauncher& launcher);

// A peer's first transfer is staged, since its link is only then made.
DirectRing find_direct_ring(const ExecContext& context, cuda::StreamLauncher& launcher,
                            std::span<const Transfer> transfers);

}  // namespace accl::runtime
