// Device memory, pinned memory and IPC.

#include "memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "graph.h"
#include "machine.h"
#include "scheduler.h"

namespace sim {
namespace {

struct IpcHandle {
  pid_t process;
  int file;
  std::uint64_t identity;
  std::size_t bytes;
  int gpu;
};
static_assert(sizeof(IpcHandle) <= sizeof(CUipcMemHandle));

std::uint64_t unmapped = 0;

std::map<std::uintptr_t, Region>& regions() {
  static auto& all = *new std::map<std::uintptr_t, Region>;
  return all;
}

// -1 on a processor that has none, which pkey_mprotect takes for no key.
int protection_key() {
  static const int kKey = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  return kKey;
}

std::uint64_t identity_of(int file) {
  struct stat status{};
  return fstat(file, &status) == 0 ? status.st_ino : 0;
}

std::uintptr_t map_device_memory(int file, std::size_t bytes, int sharing) {
  void* start = mmap(nullptr, bytes, PROT_NONE, sharing, file, 0);
  refuse_if(start == MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  pkey_mprotect(start, bytes, PROT_READ | PROT_WRITE, protection_key());
  return reinterpret_cast<std::uintptr_t>(start);
}

// CUDA does not clear new memory.
void fill_with_garbage(int file, std::size_t bytes) {
  const std::vector<char> garbage(std::min<std::size_t>(bytes, 1 << 18), '\xa5');
  for (std::size_t done = 0; done < bytes; done += garbage.size()) {
    refuse_if(write(file, garbage.data(), std::min(garbage.size(), bytes - done)) < 0,
              CUDA_ERROR_OUT_OF_MEMORY);
  }
}

Region& starting_at(std::uintptr_t start, Region::Kind kind, CUresult otherwise) {
  const auto found = regions().find(start);
  refuse_if(found == regions().end() || found->second.kind != kind, otherwise);
  return found->second;
}

// Like CUDA, waits for all that the current device has been given.
void remove_region(const Region& region) {
  refuse_during_capture();
  Scheduler::get().synchronize(Context::current());
  if (region.kind != Region::Kind::kPinned) {
    munmap(reinterpret_cast<void*>(region.start), region.bytes);
  }
  if (region.file >= 0) close(region.file);
  regions().erase(std::uintptr_t{region.start});
  ++unmapped;
}

}  // namespace

const Region* Region::at(std::uintptr_t address) {
  const auto next = regions().upper_bound(address);
  if (next == regions().begin()) return nullptr;
  const Region& region = std::prev(next)->second;
  return region.holds(address, 1) ? &region : nullptr;
}

bool Region::is_open_to_kernels_of(const Context& other) const {
  return kind == Kind::kPinned || context == &other ||
         (kind == Kind::kDevice && other.peers.contains(context));
}

std::uint64_t unmappings() { return unmapped; }

void open_device_memory_to_this_thread() { pkey_set(protection_key(), 0); }

}  // namespace sim

using sim::Context;
using sim::entry;
using sim::refuse_if;
using sim::Region;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  return entry(__func__, [&] {
    const Context& context = Context::current();
    sim::refuse_during_capture();
    refuse_if(bytes == 0, CUDA_ERROR_INVALID_VALUE);
    const int file = memfd_create("simulated GPU", MFD_CLOEXEC);
    sim::fill_with_garbage(file, bytes);
    *address = sim::map_device_memory(file, bytes, MAP_SHARED);
    sim::regions()[*address] = {.start = *address,
                                .bytes = bytes,
                                .context = &context,
                                .gpu = context.gpu,
                                .file = file,
                                .identity = sim::identity_of(file)};
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return entry(__func__, [&] {
    sim::remove_region(sim::starting_at(address, Region::Kind::kDevice, CUDA_ERROR_INVALID_VALUE));
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, std::size_t* bytes, CUdeviceptr address) {
  return entry(__func__, [&] {
    Context::current();
    const Region* region = Region::at(address);
    refuse_if(region == nullptr, CUDA_ERROR_NOT_FOUND);
    *start = region->start;
    *bytes = region->bytes;
  });
}

CUresult cuMemHostRegister(void* memory, std::size_t bytes, unsigned /*flags*/) {
  return entry(__func__, [&] {
    const Context& context = Context::current();
    sim::refuse_during_capture();
    const auto start = reinterpret_cast<std::uintptr_t>(memory);
    const auto next = sim::regions().lower_bound(start);
    refuse_if(Region::at(start) != nullptr ||
                  (next != sim::regions().end() && next->first < start + bytes),
              CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    sim::regions()[start] = {Region::Kind::kPinned, start, bytes, &context};
  });
}

CUresult cuMemHostUnregister(void* memory) {
  return entry(__func__, [&] {
    sim::remove_region(sim::starting_at(reinterpret_cast<std::uintptr_t>(memory),
                                        Region::Kind::kPinned,
                                        CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED));
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned /*flags*/) {
  return entry(__func__, [&] {
    Context::current();
    *address = reinterpret_cast<CUdeviceptr>(memory);
    const Region* region = Region::at(*address);
    refuse_if(region == nullptr || region->kind != Region::Kind::kPinned, CUDA_ERROR_INVALID_VALUE);
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** answers,
                                CUdeviceptr address) {
  return entry(__func__, [&] {
    const Region* region = Region::at(address);
    for (unsigned i = 0; i < count; ++i) {
      int& answer = *static_cast<int*>(answers[i]);
      if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        answer = region == nullptr                       ? 0
                 : region->kind == Region::Kind::kPinned ? int{CU_MEMORYTYPE_HOST}
                                                         : int{CU_MEMORYTYPE_DEVICE};
      } else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
        answer = region == nullptr ? CU_DEVICE_INVALID : region->context->device;
      } else {
        refuse_if(attributes[i] != CU_POINTER_ATTRIBUTE_IS_MANAGED, CUDA_ERROR_NOT_SUPPORTED);
        answer = 0;
      }
    }
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return entry(__func__, [&] {
    Context::current();
    const Region& region =
        sim::starting_at(address, Region::Kind::kDevice, CUDA_ERROR_INVALID_VALUE);
    sim::IpcHandle contents;
    std::memset(&contents, 0, sizeof contents);  // Handles are compared, padding and all.
    contents.process = getpid();
    contents.file = region.file;
    contents.identity = region.identity;
    contents.bytes = region.bytes;
    contents.gpu = region.gpu;
    *handle = {};
    std::memcpy(handle, &contents, sizeof contents);
  });
}

// As in CUDA, the other GPU need not be visible.
CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned /*flags*/) {
  return entry(__func__, [&] {
    const Context& context = Context::current();
    const sim::Machine& machine = sim::Machine::get();
    sim::refuse_during_capture();
    sim::IpcHandle from{};
    std::memcpy(&from, &handle, sizeof from);
    refuse_if(from.process == getpid(), CUDA_ERROR_INVALID_CONTEXT);
    refuse_if(from.gpu != context.gpu && !machine.has_peer_access(context.gpu, from.gpu),
              CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    for (auto& [start, region] : sim::regions()) {
      if (region.identity != from.identity || region.context != &context) continue;
      ++region.references;
      *address = start;
      return;
    }
    const std::string path =
        "/proc/" + std::to_string(from.process) + "/fd/" + std::to_string(from.file);
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    const bool is_alive = sim::identity_of(file) == from.identity;
    if (is_alive) {
      *address = sim::map_device_memory(
          file, from.bytes, machine.loses_data(context.gpu, from.gpu) ? MAP_PRIVATE : MAP_SHARED);
      sim::regions()[*address] = {
          Region::Kind::kImported, *address, from.bytes, &context, from.gpu, -1, from.identity};
    }
    if (file >= 0) close(file);
    refuse_if(!is_alive, CUDA_ERROR_INVALID_HANDLE);
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return entry(__func__, [&] {
    Region& region = sim::starting_at(address, Region::Kind::kImported, CUDA_ERROR_INVALID_VALUE);
    if (--region.references == 0) sim::remove_region(region);
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
