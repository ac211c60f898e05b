#include "cuda/driver/handles.h"

namespace accl::cuda {

CurrentDevice::CurrentDevice(CUcontext context) {
  CUcontext current = nullptr;
  driver().cuCtxGetCurrent(&current);
  // If this fails, so does the next call, with a better message.
  pushed_ = current != context && driver().cuCtxPushCurrent(context) == CUDA_SUCCESS;
}

CurrentDevice::~CurrentDevice() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

Stream make_stream() {
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  return Stream(stream);
}

Event make_event() {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "create an event");
  return Event(event);
}

std::uint64_t stream_id(CUstream stream) {
  unsigned long long id = 0;
  check(driver().cuStreamGetId(stream, &id), "use the stream");
  return id;
}

Pinned::Pinned(CUcontext context, std::span<std::byte> memory)
    : context_(context), memory_(memory) {
  const RelaxedCapture relaxed;
  check(driver().cuMemHostRegister(memory.data(), memory.size(),
                                   CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
        "pin staging memory");
  check(driver().cuMemHostGetDevicePointer(&start_, memory.data(), 0), "map staging memory");
}

Pinned::~Pinned() {
  const RelaxedCapture relaxed;
  const CurrentDevice current(context_);
  driver().cuMemHostUnregister(memory_.data());
}

}  // namespace accl::cuda
