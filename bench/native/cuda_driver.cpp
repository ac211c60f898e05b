#include "cuda_driver.h"

#include <dlfcn.h>

#include <array>
#include <stdexcept>

namespace accl::bench::cuda {
namespace {

constexpr unsigned kNonBlockingStream = 1;

void* symbol(void* library, const char* name) {
  void* found = dlsym(library, name);
  if (found == nullptr) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
  return found;
}

void* library() {
  static void* const handle = [] {
    void* opened = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (opened == nullptr) throw std::runtime_error(std::string("no CUDA driver: ") + dlerror());
    return opened;
  }();
  return handle;
}

int device_of(int ordinal) {
  int device = 0;
  driver().device(&device, ordinal);
  return device;
}

}  // namespace

void check(int result, const char* name) {
  if (result == 0) return;
  const char* text = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(symbol(library(), "cuGetErrorName"))(result, &text);
  throw std::runtime_error(std::string(name) + ": " + (text ? text : std::to_string(result)));
}

void* find(const char* name) {
  static const int started = reinterpret_cast<int (*)(unsigned)>(symbol(library(), "cuInit"))(0);
  check(started, "cuInit");
  return symbol(library(), name);
}

const Driver& driver() {
  static const Driver functions;
  return functions;
}

void use_gpu(int ordinal) {
  Handle context = nullptr;
  driver().retain_context(&context, device_of(ordinal));
  driver().set_context(context);
}

std::string gpu_name(int ordinal) {
  std::array<char, 256> name{};
  driver().device_name(name.data(), static_cast<int>(name.size()) - 1, device_of(ordinal));
  return name.data();
}

Owned device_memory(std::size_t bytes) {
  Address memory = 0;
  driver().allocate(&memory, bytes);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver hands out addresses as integers.
  return {reinterpret_cast<void*>(memory), [](void* at) { driver().free.unchecked(address(at)); }};
}

Owned pinned_memory(std::size_t bytes) {
  void* memory = nullptr;
  driver().allocate_pinned(&memory, bytes, 0);
  return {memory, [](void* at) { driver().free_pinned.unchecked(at); }};
}

Owned make_stream() {
  Handle stream = nullptr;
  driver().create_stream(&stream, kNonBlockingStream);
  return {stream, [](void* handle) { driver().destroy_stream.unchecked(handle); }};
}

}  // namespace accl::bench::cuda
