#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/mapping.h"
#include "transport/rdma/device.h"

// All that a rank registers. A user's buffer never is: some devices let a peer write to any region.
namespace accl::transport::rdma {

// Memory of the library's own, which is registered with each device when first used there.
class Region {
 public:
  enum class Kind : std::uint8_t { kLocal, kWritable, kGpu };

  Region(std::span<std::byte> bytes, Kind kind, int dma_buf = -1)
      : bytes_(bytes), kind_(kind), dma_buf_(dma_buf) {}

  std::span<std::byte> bytes() const { return bytes_; }
  bool holds(std::span<const std::byte> part) const;
  // Throws kSystem, naming the device, if it cannot be registered there.
  const ibv_mr& on(Device& device);
  const ibv_mr* find(const Device& device) const;

 private:
  std::span<std::byte> bytes_;
  Kind kind_;
  int dma_buf_;
  std::map<const Device*, Owned<ibv_mr>> registrations_;
};

// Buffers for data that lies in no region, which all of a rank's links share.
class Slots {
 public:
  static constexpr std::size_t kBytes = 256 * kKiB;
  static constexpr std::size_t kCount = 8;
  // How long a link that holds none waits for one, before it does without.
  static constexpr auto kTimeout = std::chrono::milliseconds(500);

  struct GiveBack {
    Slots* slots;
    void operator()(std::byte* slot) const { slots->free_.push_back(slot); }
  };
  using Slot = std::unique_ptr<std::byte, GiveBack>;

  explicit Slots(Region::Kind kind);

  Region& region() { return region_; }
  // Null if none is free. The last few are kept for links that hold none, so each gets its turn.
  Slot take(bool holds_some);
  // A byte of the region that is in no slot.
  std::span<std::byte> spare() const { return region_.bytes().last(1); }

 private:
  Mapping mapping_;
  Region region_;
  std::vector<std::byte*> free_;
};

class Memory {
 public:
  // Of host memory, however many devices it is registered with.
  static constexpr std::size_t kMostBytes = 64 * kMiB;

  struct Refund {
    std::size_t bytes;
    void operator()(Memory* memory) const { memory->used_ -= bytes; }
  };
  using Claim = std::unique_ptr<Memory, Refund>;

  // Takes from kMostBytes. Throws unless that leaves `spare` bytes.
  Claim claim(std::size_t bytes, std::size_t spare = 0);

  // Registers the slots with a device, or throws.
  void prepare(Device& device);
  Slots& landing() { return *landing_; }
  Slots& sending() { return *sending_; }

  void expose(std::span<std::byte> bytes, bool is_pinned = false);
  void conceal(std::span<std::byte> bytes);
  // Throws if the device refuses it. A rank has at most one such region.
  void expose_gpu(Device& device, std::span<std::byte> bytes, int dma_buf);
  bool is_gpu(std::span<const std::byte> bytes) const { return gpu_ && gpu_->holds(bytes); }
  bool reaches_gpu(const Device& device) const { return gpu_ && gpu_->find(device) != nullptr; }
  // The registration of the exposed memory that holds `bytes`, or null if they need a slot.
  const ibv_mr* find(Device& device, std::span<const std::byte> bytes);

 private:
  struct Exposed {
    Region region;
    bool is_pinned = false;
    Claim claim;
    bool refused = false;
  };

  std::size_t used_ = 0;
  Claim slots_claim_;
  std::optional<Slots> landing_;
  std::optional<Slots> sending_;
  std::list<Exposed> exposed_;
  std::optional<Region> gpu_;
};

}  // namespace accl::transport::rdma
