#include "cuda_driver.h"

#include <array>

namespace accl::bench::cuda {
namespace {

constexpr unsigned kNonBlockingStream = 1;

int device_of(int ordinal) {
  int device = 0;
  driver().device(&device, ordinal);
  return device;
}

}  // namespace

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
