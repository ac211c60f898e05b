#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>

#include "cuda/driver/driver.h"

namespace accl::cuda {

// Makes a device's context current, and puts back what was there.
class CurrentDevice {
 public:
  explicit CurrentDevice(CUcontext context);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  bool pushed_ = false;
};

// Lets this thread set things up while it, or another, captures a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

struct Destroy {
  void operator()(CUstream stream) const { driver().cuStreamDestroy(stream); }
  void operator()(CUevent event) const { driver().cuEventDestroy(event); }
};
using Stream = std::unique_ptr<std::remove_pointer_t<CUstream>, Destroy>;
using Event = std::unique_ptr<std::remove_pointer_t<CUevent>, Destroy>;

Stream make_stream();
Event make_event();
std::uint64_t stream_id(CUstream stream);

// Host memory that every GPU can reach.
class Pinned {
 public:
  Pinned(CUcontext context, std::span<std::byte> memory);
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
  ~Pinned();

  CUdeviceptr start() const { return start_; }

 private:
  CUcontext context_;
  std::span<std::byte> memory_;
  CUdeviceptr start_ = 0;
};

}  // namespace accl::cuda
