#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>

#include "cuda/driver/facts.h"
#include "cuda/driver/handles.h"
#include "cuda/kernels/upload.h"

namespace accl::cuda {

// A GPU's primary context with our kernels loaded. It lasts as long as the process: loading or
// unloading a module waits for running kernels, and ours may be waiting for this very thread.
struct Device {
  static const Device& get(int ordinal);

  void upload(const Upload& upload, CUstream stream) const;

  int ordinal = 0;
  CUdevice handle = 0;
  CUcontext context = nullptr;
  CUfunction cut = nullptr;
  CUfunction fold = nullptr;
  CUfunction mailbox = nullptr;
  CUfunction relay = nullptr;
  CUfunction packets = nullptr;
  CUfunction long_packets = nullptr;
  CUfunction plan = nullptr;
  CUfunction stage = nullptr;
  CUfunction stage_plan = nullptr;
  CUfunction store = nullptr;
  GpuFacts facts;
};

void launch(CUfunction kernel, unsigned blocks, unsigned threads, const void* arguments,
            CUstream stream);

}  // namespace accl::cuda
