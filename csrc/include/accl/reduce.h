#pragma once

#include <span>

#include "accl/export.h"
#include "accl/types.h"

namespace accl {

// Reduces host buffers within this process, with the arithmetic that collectives use: input i
// stands for rank i. The output may be exactly one of the inputs.
ACCL_API void reduce_local(std::span<const Buffer> inputs, const Buffer& output,
                           const Reduction& reduction = {});

}  // namespace accl
