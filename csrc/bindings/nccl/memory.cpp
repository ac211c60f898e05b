// The entry points that allocate and register buffers.

#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <set>

#include "errors.h"
#include "handles.h"

namespace accl::nccl {
namespace {

// What NCCL promises, since windows need it.
constexpr std::size_t kHostAlignment = 4096;

// What ncclMemAlloc gives where there is no GPU.
class HostHeap {
 public:
  static HostHeap& get() {
    static auto* const kHeap = new HostHeap;
    return *kHeap;
  }

  void* allocate(std::size_t bytes) {
    void* memory = nullptr;
    if (posix_memalign(&memory, kHostAlignment, bytes) != 0) {
      fail(Result::kSystemError, "cannot allocate ", bytes, " bytes of host memory");
    }
    const std::scoped_lock lock(mutex_);
    return *live_.insert(memory).first;
  }

  void release(void* memory) {
    const std::scoped_lock lock(mutex_);
    if (live_.erase(memory) == 0) refuse(memory, " did not come from ncclMemAlloc, or is free");
    std::free(memory);
  }

 private:
  std::mutex mutex_;
  std::set<void*> live_;
};

Result register_memory(const char* function, Handle handle, void* memory, std::size_t bytes,
                       void** place) {
  return guarded(function, [&] {
    const std::shared_ptr<Comm> comm = handles::find(handle);
    *non_null(place, "the place for the handle") = nullptr;
    if (bytes == 0) return;
    const gpu::Memory where = gpu::locate(non_null(memory, "the buffer"));
    const int device = where.kind == gpu::Memory::Kind::kDevice ? where.device : kHostMemory;
    const std::uint64_t id =
        comm->core().register_buffer({memory, bytes, DataType::kUInt8, device});
    *place = reinterpret_cast<void*>(id + 1);  // Null stands for no registration.
  });
}

Result deregister_memory(const char* function, Handle handle, void* registration) {
  return guarded(function, [&] {
    const std::shared_ptr<Comm> comm = handles::find(handle);
    if (registration == nullptr) return;
    Communicator& core = comm->core();
    const std::uint64_t id = reinterpret_cast<std::uintptr_t>(registration) - 1;
    try {
      core.deregister_buffer(id);
    } catch (const Error&) {
      if (!core.error()) throw;
      // The group failed during the wait. Torch must get past this call to reach its abort.
      core.deregister_buffer(id);
    }
  });
}

}  // namespace

Result ncclMemAlloc(void** memory, std::size_t bytes) {
  return guarded(__func__, [&] {
    *non_null(memory, "the place for the pointer") = nullptr;
    if (bytes == 0) return;
    const int device = gpu::current();
    *memory =
        device == kHostMemory ? HostHeap::get().allocate(bytes) : gpu::allocate(device, bytes);
  });
}

Result ncclMemFree(void* memory) {
  return guarded(__func__, [&] {
    if (memory == nullptr) return;
    if (const gpu::Memory where = gpu::locate(memory); where.kind == gpu::Memory::Kind::kHost) {
      HostHeap::get().release(memory);
    } else {
      gpu::release(where.device, memory);
    }
  });
}

Result ncclCommRegister(Handle comm, void* memory, std::size_t bytes, void** registration) {
  return register_memory(__func__, comm, memory, bytes, registration);
}

Result ncclCommDeregister(Handle comm, void* registration) {
  return deregister_memory(__func__, comm, registration);
}

// Without the device API a window is just a registered buffer, and its flags are hints.
Result ncclCommWindowRegister(Handle comm, void* memory, std::size_t bytes, void** window,
                              int /*flags*/) {
  return register_memory(__func__, comm, memory, bytes, window);
}

Result ncclCommWindowDeregister(Handle comm, void* window) {
  return deregister_memory(__func__, comm, window);
}

ACCL_SECOND_NAME(ncclMemAlloc);
ACCL_SECOND_NAME(ncclMemFree);
ACCL_SECOND_NAME(ncclCommRegister);
ACCL_SECOND_NAME(ncclCommDeregister);
ACCL_SECOND_NAME(ncclCommWindowRegister);
ACCL_SECOND_NAME(ncclCommWindowDeregister);

}  // namespace accl::nccl
