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

// The parts of a channel's GPU memory, in order.
struct PeerLayout {
  // A later channel that gets the same memory takes the next, so that a peer which is late to give
  // up a group finds its page long out of use.
  static constexpr int kPages = 8;

  std::size_t slot_bytes = 0;
  std::size_t transfer_bytes = 0;  // For what the neighbours send.
  std::size_t script_bytes = 0;
  std::size_t passing_bytes = 0;  // For what is uploaded anew for each call.
  std::size_t packet_bytes = 0;

  std::size_t transfers() const { return slot_bytes; }
  std::size_t scripts() const { return transfers() + transfer_bytes; }
  std::size_t passing() const { return scripts() + script_bytes; }
  std::size_t packets() const { return passing() + passing_bytes; }
  std::size_t state() const { return packets() + packet_bytes; }
  std::size_t page(std::size_t number) const {
    return state() + (4 * kKiB) + (number * sizeof(Page));
  }
  // A whole number of the driver's own blocks, so that sharing it shares nothing else.
  std::size_t bytes() const { return round_up(page(kPages), 2 * kMiB); }
};

// A channel's GPU memory for peer access. It is for callers' threads, with its device current, but
// any thread may let go of the pointers that it hands out. Destroying it may wait for running
// kernels.
class PeerMemory {
 public:
  virtual ~PeerMemory() = default;

  virtual const Export& exported() const = 0;
  // The same, for ranks that may map it although this one maps nothing of theirs.
  virtual const Export& offer() = 0;
  // The number of its page, which starts as zeros.
  virtual int page() const = 0;
  // The slots as a dma-buf, for RDMA devices. Empty if the driver or the GPU has none.
  virtual Fd export_slots() = 0;
  // Keeps the memory from any other use for good, since a neighbour may yet write to it.
  virtual void quarantine() = 0;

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
  virtual void* stream() const = 0;
  virtual void write(const Upload& upload) = 0;
  virtual void copy(std::uint64_t target, std::uint64_t source, std::size_t words) = 0;
  // Whether those have ended. They may be queued behind other streams' work.
  virtual bool is_idle() const = 0;
  // Blocks to fetch from this rank's own memory.
  virtual void read(std::uint64_t source, std::span<std::uint64_t> words) = 0;
};

struct Device;

// Null if the GPU has no room for it. `process` is what Export::process holds for this process.
std::unique_ptr<PeerMemory> open_peer_memory(const Device& device, const PeerLayout& layout,
                                             std::uint64_t process);

}  // namespace accl::cuda
