#pragma once

#include <memory>

#include "cuda/kernels/device.h"
#include "cuda/staging/stream_launcher.h"

namespace accl::cuda {

// `current` is the launcher's, and points to whichever device it has entered.
std::unique_ptr<CallSequence> make_call_sequence(const Pipes& pipes, const Device* const& current);

}  // namespace accl::cuda
