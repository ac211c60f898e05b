#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cuda/driver/facts.h"
#include "cuda/kernels/sync_flags.h"
#include "cuda/staging/peer_memory.h"

namespace accl::cuda {

// Up to this much each way, one block of a kernel does a call's copies. Above, copy engines do as
// well, and leave the multiprocessors to others.
inline constexpr std::size_t kMostRelayBytes = std::size_t{8} << 20;

struct Copy {
  enum class Way : std::uint8_t { kToHost, kToDevice, kOnDevice };

  Way way = Way::kToHost;
  std::byte* target = nullptr;
  const std::byte* source = nullptr;
  std::size_t bytes = 0;
  bool shares_buffers =
      false;  // Both ends lie in the same allocations as those of the copy before.
};

struct Launch {
  PlanArguments
      arguments{};  // The launcher fills in the sync flags, the timeout and the call's number.
  unsigned blocks = 1;
};

// One slice's work on the GPU, before the CPU's part and after it.
struct SliceCopies {
  std::vector<Copy> out;
  std::vector<Copy> in;
  std::optional<Launch> out_kernel;
  std::optional<Launch> in_kernel;
};

// The stream's side of one call.
struct Program {
  // How far the copies out may run beside the copies in, which have a stream of their own.
  enum class Overlap : std::uint8_t {
    kFree,
    kLinked,  // Events repeat what the sync flags order, so that a graph has it as edges.
    kNone,
  };

  std::uint32_t call = 0;  // Not zero.
  std::uint32_t slices = 1;
  std::uint32_t depth = 2;
  std::function<void(std::uint32_t slice, SliceCopies&)> fill;
  std::vector<Upload> uploads;
  // If set, this one kernel is the whole call, and `fill` is not used.
  std::optional<Launch> alone;
  // If set, called with a rising count before anything is enqueued that waits for other ranks.
  // Those that share a hardware queue use it to let each other enqueue first what is waited for.
  std::function<void(std::uint32_t point)> before_wait;
  // False where a spinning kernel would keep a peer's process off the GPU.
  bool may_spin = false;
  bool captured = false;
  Overlap overlap = Overlap::kFree;
  std::chrono::milliseconds timeout{};
};

// Puts one rank's calls on CUDA streams, in one order. Only callers' threads use it, one at a time.
class StreamLauncher {
 public:
  // Makes a device current for the launcher's other methods, until it is destroyed.
  class Scope {
   public:
    virtual ~Scope() = default;
  };

  // `sync flags` must lie in memory that is then pinned. Throws kUnsupported without CUDA.
  static std::unique_ptr<StreamLauncher> open(SyncFlags& sync_flags);
  virtual ~StreamLauncher() = default;

  virtual std::unique_ptr<Scope> enter(int device) = 0;
  virtual const GpuFacts& gpu() const = 0;
  // As far as the driver can tell, which is not for a GPU that this process cannot see.
  virtual bool has_nvlink_to(const GpuFacts& other) const = 0;
  // Made on first use, on the GPU that is current then. Null on any other, or if there is no room.
  virtual PeerMemory* peer_memory(std::uint64_t process) = 0;

  // Pins `memory`, unless it is pinned, and holds `owner` until no one else does.
  virtual void pin(std::span<std::byte> memory, std::shared_ptr<const void> owner) = 0;

  // Where kernels find pinned memory.
  virtual std::uint64_t mapped(const void* address) const = 0;

  virtual bool is_capturing(void* stream) = 0;
  virtual void enqueue(Program& program, void* stream) = 0;
  // As enqueue(), for a stream that is being captured. `on_release` runs once the graph and its
  // instances are gone, on a thread that must not call CUDA.
  virtual void capture(Program& program, void* stream, std::function<void()> on_release) = 0;
};

}  // namespace accl::cuda
