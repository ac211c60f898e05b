// Finding entry points, naming errors, and failing on request.

#include "api.h"

#include <dlfcn.h>

#include <string>
#include <string_view>

namespace sim {
namespace {

thread_local const char* failing_function = nullptr;
thread_local CUresult failing_result = CUDA_SUCCESS;

const char* name_of(CUresult result) {
#define SIM_NAME(name) \
  case name:           \
    return #name;
  switch (result) {
    SIM_NAME(CUDA_SUCCESS)
    SIM_NAME(CUDA_ERROR_INVALID_VALUE)
    SIM_NAME(CUDA_ERROR_OUT_OF_MEMORY)
    SIM_NAME(CUDA_ERROR_NO_DEVICE)
    SIM_NAME(CUDA_ERROR_INVALID_DEVICE)
    SIM_NAME(CUDA_ERROR_INVALID_CONTEXT)
    SIM_NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)
    SIM_NAME(CUDA_ERROR_INVALID_HANDLE)
    SIM_NAME(CUDA_ERROR_ILLEGAL_STATE)
    SIM_NAME(CUDA_ERROR_NOT_FOUND)
    SIM_NAME(CUDA_ERROR_NOT_READY)
    SIM_NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
    SIM_NAME(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
    SIM_NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
    SIM_NAME(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)
    SIM_NAME(CUDA_ERROR_MISALIGNED_ADDRESS)
    SIM_NAME(CUDA_ERROR_LAUNCH_FAILED)
    SIM_NAME(CUDA_ERROR_NOT_SUPPORTED)
    SIM_NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    SIM_NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
    SIM_NAME(CUDA_ERROR_STREAM_CAPTURE_MERGE)
    SIM_NAME(CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
    SIM_NAME(CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
    SIM_NAME(CUDA_ERROR_CAPTURED_EVENT)
    default:
      return "CUDA_ERROR_UNKNOWN";
  }
#undef SIM_NAME
}

}  // namespace

Lock& driver_lock() {
  static auto& lock = *new Lock;
  return lock;
}

CUresult entry(const char* function, const std::function<void()>& body) {
  const std::string_view name(function);
  if (failing_function != nullptr && name.substr(0, name.find("_v")) == failing_function) {
    failing_function = nullptr;
    return failing_result;
  }
  const std::scoped_lock lock(driver_lock());
  try {
    body();
  } catch (const CUresult result) {
    return result;
  }
  return CUDA_SUCCESS;
}

}  // namespace sim

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

void simFailNextCall(const char* function, CUresult result) {
  sim::failing_function = function;
  sim::failing_result = result;
}

CUresult cuGetErrorName(CUresult result, const char** name) {
  *name = sim::name_of(result);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  return cuGetErrorName(result, text);
}

// The library has one form of each function, which is that of CUDA 12.0.
CUresult cuGetProcAddress(const char* name, void** address, int /*version*/, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* /*status*/) {
  static void* const kSelf = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *address = dlsym(kSelf, (std::string(name) + "_v2").c_str());
  if (*address == nullptr) *address = dlsym(kSelf, name);
  return *address != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
