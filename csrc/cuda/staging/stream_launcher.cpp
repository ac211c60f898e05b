#include "cuda/staging/stream_launcher.h"

#include "cuda/staging/call_sequence.h"

namespace accl::cuda {
namespace {

class DriverLauncher final : public StreamLauncher {
 public:
  std::unique_ptr<Scope> enter(int ordinal) override {
    struct Entered final : Scope {
      explicit Entered(CUcontext context) : current(context) {}
      CurrentDevice current;
    };
    if (device_ == nullptr || device_->ordinal != ordinal) device_ = &Device::get(ordinal);
    return std::make_unique<Entered>(device_->context);
  }

  const GpuFacts& gpu() const override { return device_->facts; }

  // GPUs have native atomics between them only over NVLink.
  bool has_nvlink_to(const GpuFacts& other) const override {
    CUdevice handle = 0;
    int atomics = 0;
    return driver().cuDeviceGetByPCIBusId(&handle, other.bus.data()) == CUDA_SUCCESS &&
           driver().cuDeviceGetP2PAttribute(&atomics,
                                            CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
                                            device_->handle, handle) == CUDA_SUCCESS &&
           atomics != 0;
  }

  std::unique_ptr<PeerMemory> allocate(const PeerLayout& layout, std::uint64_t process) override {
    return open_peer_memory(*device_, layout, process);
  }

  std::unique_ptr<Pin> pin(std::span<std::byte> memory) override {
    struct Registered final : Pin {
      Registered(CUcontext context, std::span<std::byte> bytes) : pinned(context, bytes) {}
      std::uint64_t address() const override { return pinned.start(); }
      Pinned pinned;
    };
    return std::make_unique<Registered>(device_->context, memory);
  }

  std::unique_ptr<CallSequence> make_sequence(const Pipes& pipes) override {
    return make_call_sequence(pipes, device_);
  }

  bool is_capturing(void* stream) override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    check(driver().cuStreamIsCapturing(static_cast<CUstream>(stream), &status), "use the stream");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  std::uint64_t id_of(void* stream) override { return stream_id(static_cast<CUstream>(stream)); }

 private:
  const Device* device_ = nullptr;
};

}  // namespace

std::unique_ptr<StreamLauncher> StreamLauncher::open() {
  driver();
  return std::make_unique<DriverLauncher>();
}

}  // namespace accl::cuda
