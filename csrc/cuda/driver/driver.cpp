#include "cuda/driver/driver.h"

#include <cstddef>

#include "base/error.h"
#include "cuda/driver/facts.h"
#include "cuda_loader.h"

namespace accl::cuda {
namespace {

#if CUDA_VERSION >= 13000
static_assert(sizeof(BatchAttributes) == sizeof(CUmemcpyAttributes) &&
              offsetof(BatchAttributes, flags) == offsetof(CUmemcpyAttributes, flags) &&
              BatchAttributes().source_order == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM &&
              BatchAttributes().flags == CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE);
#endif

Driver load() {
  using Lookup = CUresult (*)(const char*, void**, int, cuuint64_t, void*);
  const auto lookup = reinterpret_cast<Lookup>(loader::find("cuGetProcAddress_v2"));
  const auto find = [&]<typename Function>(const char* name, Function& function,
                                           bool needed = true) {
    void* address = nullptr;
    if (lookup != nullptr) {
      lookup(name, &address, kDriverApiVersion, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    }
    if (needed) loader::require_found(address, name);
    function = reinterpret_cast<Function>(address);
  };

  Driver loaded;
#define ACCL_FIND(name) find(#name, loaded.name);
  ACCL_DRIVER_FUNCTIONS(ACCL_FIND)
#undef ACCL_FIND
  find("cuGraphAddDependencies", loaded.add_edges);
  find("cuGraphRemoveDependencies", loaded.remove_edges);
  find("cuStreamGetCaptureInfo", loaded.get_capture_info);
  find("cuMemGetHandleForAddressRange", loaded.get_range_handle, false);
  // By its symbol, since a lookup by version would settle for the form of 12.8.
  loaded.copy_batch =
      reinterpret_cast<decltype(loaded.copy_batch)>(loader::find("cuMemcpyBatchAsync_v2"));
  return loaded;
}

}  // namespace

const Driver& driver() {
  static const Driver kDriver = load();
  return kDriver;
}

void check(CUresult result, const char* action) {
  if (result != CUDA_SUCCESS) {
    fail(ErrorCode::kSystem, "cannot ", action, ": ", loader::error_text(result));
  }
}

std::string toolkit_version() { return concat(CUDA_VERSION / 1000, ".", CUDA_VERSION % 1000 / 10); }

std::string architectures() { return ACCL_CUDA_ARCHITECTURES; }

}  // namespace accl::cuda
