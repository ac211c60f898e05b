#include "gpu.h"

#include <array>
#include <map>
#include <mutex>

#include "accl/types.h"
#include "cuda_loader.h"

namespace accl::nccl::gpu {
namespace {

using cuda::loader::Function;
using Context = void*;
using Event = void*;

constexpr int kMemoryTypeAttribute = 2;
constexpr int kIsManagedAttribute = 8;
constexpr int kOrdinalAttribute = 9;
constexpr int kPageableAccessAttribute = 88;
constexpr unsigned kDeviceMemoryType = 2;
constexpr unsigned kNonBlockingStream = 1;
constexpr unsigned kEventWithoutTiming = 2;
constexpr std::uintptr_t kPerThreadStream = 2;

struct Driver {
  Function<int*> device_count{"cuDeviceGetCount"};
  Function<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  Function<char*, int, int> bus_id{"cuDeviceGetPCIBusId"};
  Function<int*> context_device{"cuCtxGetDevice"};
  Function<Context*, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Function<Context> push_context{"cuCtxPushCurrent_v2"};
  Function<Context*> pop_context{"cuCtxPopCurrent_v2"};
  Function<unsigned, const int*, void* const*, const void*> inspect{"cuPointerGetAttributes"};
  Function<void**, std::size_t> allocate{"cuMemAlloc_v2"};
  Function<void*> free{"cuMemFree_v2"};
  Function<void*, const void*, std::size_t, Stream> copy{"cuMemcpyAsync"};
  Function<Stream*, unsigned> create_stream{"cuStreamCreate"};
  Function<Stream> destroy_stream{"cuStreamDestroy_v2"};
  Function<Stream> synchronize{"cuStreamSynchronize"};
  Function<Stream, int*> capture_status{"cuStreamIsCapturing"};
  Function<Stream, Event, unsigned> await{"cuStreamWaitEvent"};
  Function<Event*, unsigned> create_event{"cuEventCreate"};
  Function<Event> destroy_event{"cuEventDestroy_v2"};
  Function<Event, Stream> record{"cuEventRecord"};
};

const Driver& driver() {
  static const Driver kDriver;
  return kDriver;
}

Context primary_context(int device) {
  static std::mutex mutex;
  static auto& retained = *new std::map<int, Context>;
  const std::scoped_lock lock(mutex);
  Context& context = retained[device];
  if (context == nullptr) driver().retain_context(&context, device);
  return context;
}

// Makes a GPU current until it is destroyed.
class Entered {
 public:
  explicit Entered(int device) { driver().push_context(primary_context(device)); }
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;
  ~Entered() {
    Context popped = nullptr;
    driver().pop_context.unchecked(&popped);
  }
};

}  // namespace

int count() {
  static const int kCount = [] {
    int found = 0;
    if (cuda::loader::has_gpu()) driver().device_count(&found);
    return found;
  }();
  return kCount;
}

int current() {
  if (count() == 0) return kHostMemory;
  int device = 0;
  return driver().context_device.unchecked(&device) == 0 ? device : 0;
}

int nvml_index(int device) {
  if (device == kHostMemory) return -1;
  static void* const kNvml = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  const auto succeeds = [](const char* name, auto... arguments) {
    void* function = kNvml != nullptr ? dlsym(kNvml, name) : nullptr;
    return function != nullptr &&
           reinterpret_cast<int (*)(decltype(arguments)...)>(function)(arguments...) == 0;
  };
  static const bool kHasStarted = succeeds("nvmlInit_v2");
  std::array<char, 32> bus{};
  driver().bus_id(bus.data(), bus.size() - 1, device);
  void* handle = nullptr;
  unsigned index = 0;
  const bool is_known = kHasStarted &&
                        succeeds("nvmlDeviceGetHandleByPciBusId_v2", bus.data(), &handle) &&
                        succeeds("nvmlDeviceGetIndex", handle, &index);
  return is_known ? static_cast<int>(index) : -1;
}

Memory locate(const void* pointer) {
  if (count() == 0) return {};
  static constexpr std::array kWanted{kMemoryTypeAttribute, kIsManagedAttribute, kOrdinalAttribute};
  unsigned type = 0;
  unsigned is_managed = 0;
  int device = 0;
  const std::array<void*, kWanted.size()> answers{&type, &is_managed, &device};
  driver().inspect(kWanted.size(), kWanted.data(), answers.data(), pointer);
  if (type == 0) return {};
  const bool is_device = type == kDeviceMemoryType && is_managed == 0;
  return {is_device ? Memory::Kind::kDevice : Memory::Kind::kReachable, device};
}

bool reaches_pageable(int device) {
  int reaches = 0;
  driver().device_attribute(&reaches, kPageableAccessAttribute, device);
  return reaches != 0;
}

void* allocate(int device, std::size_t bytes) {
  const Entered entered(device);
  void* memory = nullptr;
  driver().allocate(&memory, bytes);
  return memory;
}

void release(int device, void* memory) {
  const Entered entered(device);
  driver().free(memory);
}

bool is_per_thread(Stream stream) {
  return reinterpret_cast<std::uintptr_t>(stream) == kPerThreadStream;
}

bool is_capturing(int device, Stream stream) {
  if (stream == nullptr) return false;  // The legacy stream cannot be captured.
  const Entered entered(device);
  int status = 0;
  driver().capture_status(stream, &status);
  return status != 0;
}

void synchronize(int device, Stream stream) {
  const Entered entered(device);
  driver().synchronize(stream);
}

void read_after(int device, Stream stream, void* target, const void* source, std::size_t bytes) {
  const Entered entered(device);
  // A copy to pageable memory waits inside the driver, where it could hold up other threads.
  driver().synchronize(stream);
  driver().copy(target, source, bytes, stream);
  driver().synchronize(stream);
}

Detour::~Detour() {
  if (stream_ != nullptr) driver().destroy_stream.unchecked(stream_);
  if (event_ != nullptr) driver().destroy_event.unchecked(event_);
}

Stream Detour::stream() {
  if (stream_ == nullptr) {
    const Entered entered(device_);
    driver().create_stream(&stream_, kNonBlockingStream);
  }
  return stream_;
}

void Detour::order(Stream earlier, Stream later) {
  const Entered entered(device_);
  if (event_ == nullptr) driver().create_event(&event_, kEventWithoutTiming);
  driver().record(event_, earlier);
  driver().await(later, event_, 0);
}

}  // namespace accl::nccl::gpu
