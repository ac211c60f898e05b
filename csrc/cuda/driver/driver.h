#pragma once

#include <cuda.h>

#include <array>

// The functions of the CUDA driver that the library calls, with the toolkit's types.
namespace accl::cuda {

// The version whose form of each function we use, and so the oldest driver that serves.
inline constexpr int kDriverApiVersion = 12000;

// clang-format off
#define ACCL_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetCurrent) X(cuCtxPopCurrent) X(cuCtxPushCurrent) X(cuDeviceGet) \
  X(cuDevicePrimaryCtxRetain) X(cuDeviceGetUuid) X(cuDeviceGetName) X(cuEventCreate) \
  X(cuEventDestroy) X(cuEventRecord) X(cuFuncGetAttribute) \
  X(cuGraphRetainUserObject) X(cuLaunchKernel) \
  X(cuMemHostGetDevicePointer) X(cuMemHostRegister) X(cuMemHostUnregister) X(cuMemcpyDtoDAsync) \
  X(cuMemcpyDtoHAsync) X(cuMemcpyHtoDAsync) X(cuModuleGetFunction) X(cuModuleLoadData) \
  X(cuStreamBatchMemOp) X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamGetId) \
  X(cuStreamIsCapturing) X(cuStreamWaitEvent) X(cuThreadExchangeStreamCaptureMode) \
  X(cuUserObjectCreate) X(cuCtxEnablePeerAccess) X(cuDeviceGetAttribute) \
  X(cuDeviceGetByPCIBusId) X(cuDeviceGetP2PAttribute) X(cuDeviceGetPCIBusId) \
  X(cuIpcCloseMemHandle) X(cuIpcGetMemHandle) X(cuIpcOpenMemHandle) X(cuMemAlloc) X(cuMemFree) \
  X(cuMemGetAddressRange) X(cuMemsetD8Async) X(cuStreamQuery) X(cuStreamSynchronize) \
  X(cuMemcpy2DAsync) X(cuGraphAddEventRecordNode)
// clang-format on

// CUmemcpyAttributes, which toolkits before 12.8 lack: in stream order, by the copy engines.
struct BatchAttributes {
  int source_order = 1;
  std::array<int, 4> location_hints{};
  unsigned flags = 1;
};

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name.
#define ACCL_DECLARE(name) decltype(&::name) name = nullptr;
  ACCL_DRIVER_FUNCTIONS(ACCL_DECLARE)
#undef ACCL_DECLARE
  // Null if the driver lacks it: only GPUDirect asks.
  decltype(&::cuMemGetHandleForAddressRange) get_range_handle = nullptr;
  // cuMemcpyBatchAsync as of CUDA 13, or null before that.
  CUresult (*copy_batch)(CUdeviceptr*, CUdeviceptr*, size_t*, size_t, BatchAttributes*, size_t*,
                         size_t, CUstream) = nullptr;
  // Newer toolkits declare these three with another argument.
  CUresult (*add_edges)(CUgraph, const CUgraphNode*, const CUgraphNode*, size_t) = nullptr;
  decltype(add_edges) remove_edges = nullptr;
  CUresult (*get_capture_info)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                               const CUgraphNode**, size_t*) = nullptr;
};

// Throws kUnsupported if there is no driver, or no GPU.
const Driver& driver();

// Throws "cannot <action>: ..." unless the call succeeded.
void check(CUresult result, const char* action);

}  // namespace accl::cuda
