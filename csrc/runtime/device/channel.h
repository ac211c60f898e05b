#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/mapping.h"
#include "runtime/device/device_queue.h"

namespace accl::runtime {

// What carries CUDA calls in one order. A group has one for its collectives. Transfers borrow one
// for each stream that has some pending, so they wait for no collective, and for no other stream.
//
// Callers' threads use it under the mutex of its ChannelSet, and the engine uses its queue.
class Channel {
 public:
  // A slice may have up to `most_copies` each way.
  Channel(cuda::StreamLauncher& launcher, std::size_t most_copies);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  cuda::SyncFlags& flags() const { return *pipes_[0].flags; }
  std::uint64_t flags_address() const { return pipes_[0].flags_address; }
  DeviceQueue& queue() { return queue_; }
  cuda::CallSequence& sequence() const { return *sequence_; }

  // A graph keeps its number, which eager calls must not come round to. Zero is no call's.
  std::uint32_t number_call(bool captured) {
    return captured ? 2 * ++captured_ : (2 * eager_++) + 1;
  }
  // Of the uncaptured call before that one.
  static std::uint32_t number_before(std::uint32_t call) { return call - 2; }

  // Its slots in host memory, and behind them, any packets' rings. They cost nothing until they are
  // pinned.
  void map_ring(const Fd& memory, std::size_t bytes, std::size_t packet_bytes = 0) {
    ring_.emplace(memory, bytes + packet_bytes);
    ring_bytes_ = bytes;
  }
  std::span<std::byte> ring() const { return ring_->bytes().first(ring_bytes_); }
  std::span<std::byte> packet_rings() const { return ring_->bytes().subspan(ring_bytes_); }
  // Pins the slots the first time. Returns what leads from their addresses to where kernels find
  // them.
  std::uint64_t pin_ring(cuda::StreamLauncher& launcher);
  // The same for the packets' rings, but returns where kernels find them.
  std::uint64_t pin_packets(cuda::StreamLauncher& launcher);
  // The same for the memory in which the cut kernel reports, which keeps its first size.
  std::uint64_t pin_report(cuda::StreamLauncher& launcher, std::size_t bytes);
  std::span<std::byte> report() const { return report_->bytes(); }
  // Pins a part of other memory, and keeps that mapped. Returns where kernels find the part.
  std::uint64_t pin_part(cuda::StreamLauncher& launcher, std::shared_ptr<const Mapping> whole,
                         std::span<std::byte> part);

  std::size_t gpu_memory_bytes() const { return gpu_memory ? gpu_memory->exported().bytes : 0; }

  std::span<std::byte> exposed;                  // The part of the ring that RDMA may use.
  std::unique_ptr<cuda::PeerMemory> gpu_memory;  // Null without peer access.
  std::atomic<bool> may_be_written{false};  // That memory, by a neighbour in a failed transfer.
  bool is_pushed_to = false;                // By neighbours' kernels, in collectives.
  bool has_calls = true;                    // If not, it is there only to own memory.

  // These are for transfers.
  std::pair<int, std::uint64_t> last_stream;  // Its device and id.
  bool is_reserved = false;                   // For one group's graphs.
  std::byte* direct_ring = nullptr;           // In GPU memory that RDMA reaches.

 private:
  Mapping control_memory_;
  std::unique_ptr<cuda::Pin> control_pin_;
  cuda::Pipes pipes_;
  std::optional<Mapping> ring_;
  std::size_t ring_bytes_ = 0;
  std::unique_ptr<cuda::Pin> ring_pin_;
  std::unique_ptr<cuda::Pin> packet_pin_;
  std::optional<Mapping> report_;
  std::unique_ptr<cuda::Pin> report_pin_;
  std::shared_ptr<const Mapping> whole_;
  std::vector<std::unique_ptr<cuda::Pin>> part_pins_;
  std::unique_ptr<cuda::CallSequence> sequence_;
  DeviceQueue queue_;
  std::uint32_t eager_ = 0;
  std::uint32_t captured_ = 0;
};

}  // namespace accl::runtime
