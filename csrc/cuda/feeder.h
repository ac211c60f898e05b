#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cuda/gates.h"

namespace accl::cuda {

struct Copy {
  enum class Way : std::uint8_t { kToHost, kToDevice, kOnDevice };

  Way way = Way::kToHost;
  std::byte* target = nullptr;
  const std::byte* source = nullptr;
  std::size_t bytes = 0;
};

// One slice's copies, before the CPU's part and after it.
struct SliceCopies {
  std::vector<Copy> out;
  std::vector<Copy> in;
};

// The stream's side of one call.
struct Program {
  std::uint32_t call = 0;  // Not zero.
  std::uint32_t slices = 1;
  std::uint32_t depth = 2;
  std::function<void(std::uint32_t slice, SliceCopies&)> fill;
  // If set, called before each wait for slice i's results is enqueued, with i. Ranks that share a
  // hardware queue use it to let each other enqueue first what that wait depends on.
  std::function<void(std::uint32_t slice)> before_wait;
  // False where a spinning kernel would keep a peer's process off the GPU.
  bool may_spin = false;
  std::chrono::milliseconds timeout{};
};

// Puts one rank's calls on CUDA streams, in one order. Only callers' threads use it, one at a time.
class Feeder {
 public:
  // Makes a device current for the feeder's other methods, until it is destroyed.
  class Scope {
   public:
    virtual ~Scope() = default;
  };

  // `gates` must lie in memory that is then pinned. Throws kUnsupported without CUDA.
  static std::unique_ptr<Feeder> open(Gates& gates);
  virtual ~Feeder() = default;

  virtual std::unique_ptr<Scope> enter(int device) = 0;
  // Tells GPUs apart, across processes. Not zero.
  virtual std::uint64_t gpu_id() const = 0;

  // Pins `memory`, unless it is pinned, and holds `owner` until no one else does.
  virtual void pin(std::span<std::byte> memory, std::shared_ptr<const void> owner) = 0;

  virtual bool is_capturing(void* stream) = 0;
  virtual void enqueue(const Program& program, void* stream) = 0;
  // As enqueue(), for a stream that is being captured. `on_release` runs once the graph and its
  // instances are gone, on a thread that must not call CUDA.
  virtual void capture(const Program& program, void* stream, std::function<void()> on_release) = 0;
};

// The toolkit's version and the architectures built for. Both are empty in a host-only build.
std::string toolkit_version();
std::string architectures();

}  // namespace accl::cuda
