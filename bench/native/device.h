#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

namespace accl::bench {

// One rank's memory and stream. Work is ordered, and complete after synchronize().
class Device {
 public:
  static constexpr std::size_t kMostBytesMoved = std::size_t{8} << 20;  // By one write or read.

  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual void* stream() const = 0;
  virtual std::byte* allocate(std::size_t bytes) = 0;  // Lives as long as the device.
  virtual void set(std::byte* target, int value, std::size_t bytes) = 0;
  virtual void copy(std::byte* target, const std::byte* source, std::size_t bytes) = 0;
  virtual void write(std::byte* target, std::span<const std::byte> bytes) = 0;
  // The bytes, in host memory that is good until the next call.
  virtual std::span<const std::byte> read(const std::byte* source, std::size_t bytes) = 0;
  virtual void synchronize() = 0;
  // Records what `enqueue` puts on the stream as a graph, and returns what launches it.
  virtual std::function<void()> capture(const std::function<void()>& enqueue) = 0;
};

std::unique_ptr<Device> make_host_device();
std::unique_ptr<Device> make_cuda_device(int ordinal);

}  // namespace accl::bench
