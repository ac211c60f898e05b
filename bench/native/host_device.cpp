#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>
#include <vector>

#include "device.h"

namespace accl::bench {
namespace {

class HostDevice final : public Device {
 public:
  void* stream() const override { return nullptr; }

  std::byte* allocate(std::size_t bytes) override {
    constexpr std::size_t kPage = 4096;
    void* memory = std::aligned_alloc(kPage, (bytes / kPage + 1) * kPage);
    if (memory == nullptr) throw std::bad_alloc();
    allocations_.emplace_back(memory, std::free);
    return static_cast<std::byte*>(memory);
  }

  void set(std::byte* target, int value, std::size_t bytes) override {
    std::memset(target, value, bytes);
  }

  void copy(std::byte* target, const std::byte* source, std::size_t bytes) override {
    std::memcpy(target, source, bytes);
  }

  void write(std::byte* target, std::span<const std::byte> bytes) override {
    copy(target, bytes.data(), bytes.size());
  }

  std::span<const std::byte> read(const std::byte* source, std::size_t bytes) override {
    return {source, bytes};
  }

  void synchronize() override {}  // Host calls block.

  std::function<void()> capture(const std::function<void()>& /*enqueue*/) override {
    throw std::runtime_error("only CUDA calls can be captured in a graph");
  }

 private:
  std::vector<std::unique_ptr<void, void (*)(void*)>> allocations_;
};

}  // namespace

std::unique_ptr<Device> make_host_device() { return std::make_unique<HostDevice>(); }

}  // namespace accl::bench
