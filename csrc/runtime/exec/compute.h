#pragma once

#include <cstddef>
#include <cstdint>

#include "base/thread_pool.h"
#include "runtime/exec/context.h"
#include "runtime/exec/layout.h"

namespace accl::runtime {

// Runs a copy, scale or reduce step on the CPU, for one slice in which it has `bytes`. `threads`
// may be null.
void compute(ExecContext& context, const Call& call, const Layout& layout, const plan::Step& step,
             std::uint32_t slice, std::size_t bytes, ThreadPool* threads);

}  // namespace accl::runtime
