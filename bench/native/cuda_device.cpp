#include <cstring>
#include <vector>

#include "cuda_driver.h"
#include "device.h"

namespace accl::bench {
namespace {

using cuda::address;
using cuda::driver;

constexpr int kCaptureThreadLocal = 1;  // Other ranks' threads go on calling CUDA meanwhile.

class CudaDevice final : public Device {
 public:
  void* stream() const override { return stream_.get(); }

  std::byte* allocate(std::size_t bytes) override {
    return static_cast<std::byte*>(allocations_.emplace_back(cuda::device_memory(bytes)).get());
  }

  void set(std::byte* target, int value, std::size_t bytes) override {
    driver().set_bytes(address(target), static_cast<unsigned char>(value), bytes, stream());
  }

  void copy(std::byte* target, const std::byte* source, std::size_t bytes) override {
    driver().within_device(address(target), address(source), bytes, stream());
  }

  void write(std::byte* target, std::span<const std::byte> bytes) override {
    std::memcpy(window_.get(), bytes.data(), bytes.size());
    driver().to_device(address(target), window_.get(), bytes.size(), stream());
    synchronize();
  }

  std::span<const std::byte> read(const std::byte* source, std::size_t bytes) override {
    driver().to_host(window_.get(), address(source), bytes, stream());
    synchronize();
    return {static_cast<const std::byte*>(window_.get()), bytes};
  }

  void synchronize() override { driver().synchronize(stream()); }

  std::function<void()> capture(const std::function<void()>& enqueue) override {
    driver().begin_capture(stream(), kCaptureThreadLocal);
    enqueue();
    cuda::Handle handle = nullptr;
    driver().end_capture(stream(), &handle);
    const std::shared_ptr<void> graph(handle, [](void* g) { driver().destroy_graph.unchecked(g); });
    driver().instantiate(&handle, graph.get(), 0);
    const std::shared_ptr<void> executable(
        handle, [](void* e) { driver().destroy_executable.unchecked(e); });
    // A first launch would upload, and may then wait for a GPU on which other ranks wait for us.
    driver().upload_graph(executable.get(), stream());
    synchronize();
    return [this, graph, executable] { driver().launch_graph(executable.get(), stream()); };
  }

 private:
  cuda::Owned stream_ = cuda::make_stream();
  cuda::Owned window_ = cuda::pinned_memory(kMostBytesMoved);
  std::vector<cuda::Owned> allocations_;
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(int ordinal) {
  cuda::use_gpu(ordinal);
  return std::make_unique<CudaDevice>();
}

}  // namespace accl::bench
