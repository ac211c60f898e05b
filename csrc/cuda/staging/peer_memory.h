#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "base/fd.h"
#include "base/numbers.h"
#include "cuda/kernels/plan_kernel.h"
#include "cuda/kernels/upload.h"

namespace accl::cuda {

// An allocation of GPU memory, as its owner describes it to other ranks.
struct Export {
  std::uint64_t process = 0;
  std::uint64_t address = 0;  // Zero for none.
  std::uint64_t bytes = 0;
  std::int32_t device = 0;
  std::uint32_t has_handle = 0;  // Memory from a pool or a virtual mapping has none.
  std::array<std::byte, 64> handle{};
};

// The GPU memory that all of one rank's groups share for peer access. It is for callers' threads,
// with its device current, but any thread may let go of the pointers that it hands out.
class PeerMemory {
 public:
  static constexpr std::size_t kSlotBytes = 32 * kMiB;
  static constexpr std::size_t kScriptBytes = 4 * kMiB;
  static constexpr std::size_t kPassingBytes = 2 * kMiB;

  virtual ~PeerMemory() = default;

  virtual const Export& exported() const = 0;
  // Offsets in that allocation. The slots come first.
  static constexpr std::size_t kScripts = kSlotBytes;
  // For what is uploaded anew for each call.
  static constexpr std::size_t kPassing = kScripts + kScriptBytes;
  static constexpr std::size_t kLogCounters = kPassing + kPassingBytes;
  static constexpr std::size_t page_offset(std::size_t page) {
    return kLogCounters + (4 * kKiB) + (page * sizeof(Page));
  }

  // The slots as a dma-buf, for RDMA devices. Empty if the driver or the GPU has none.
  virtual Fd export_slots() = 0;

  // The number of a page of zeros, which is free again once the pointer and its copies are gone.
  // Null if there is none.
  virtual std::shared_ptr<const int> take_page() = 0;
  // Another rank's memory as this one addresses it, or null if it cannot.
  virtual std::shared_ptr<const std::uint64_t> import(const Export& memory) = 0;
  // Unmaps the imports that nothing refers to.
  virtual void forget_imports() = 0;
  // The allocation that holds `address`. Empty if none does.
  virtual Export export_around(const void* address) = 0;

  // Where a script is kept for good, unless there is no room. `loaded` says whether it is there
  // yet, and is the caller's to set.
  struct CachedScript {
    std::uint64_t address = 0;
    bool loaded = false;
  };
  virtual CachedScript* cache_script(std::span<const std::uint64_t> words) = 0;

  // These work on a stream of their own, with kernels, and so test what kernels can reach.
  virtual void write(const Upload& upload) = 0;
  virtual void copy(std::uint64_t target, std::uint64_t source, std::size_t words) = 0;
  // Whether those have ended. They may be queued behind other streams' work.
  virtual bool is_idle() const = 0;
  // Blocks to fetch from this rank's own memory.
  virtual void read(std::uint64_t source, std::span<std::uint64_t> words) = 0;
};

struct Device;

// Null if the GPU has no room for it. `process` is what Export::process holds for this process.
std::unique_ptr<PeerMemory> open_peer_memory(const Device& device, std::uint64_t process);

}  // namespace accl::cuda
