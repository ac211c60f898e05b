#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "cuda/kernels/packet_kernel.h"

namespace accl::runtime {

// The CPU's end of packets in host memory (cuda/kernels/packet_kernel.h), in a group without peer
// access.
//
// The ranks of an all_to_all do not know each other's sizes, but each pair knows its own, and sends
// a short block in packets. A rank whose blocks are all short runs the packet kernel. Any other
// stages its call, and its CPU then does the kernel's part, while the stream is held.
class HostPackets {
 public:
  // `launch` is that of an all_to_all, with the CPU's addresses.
  HostPackets(const cuda::PacketLaunch& launch, std::uint64_t group)
      : launch_(launch), group_(group) {}

  std::size_t most_bytes() const { return launch_.most_bytes; }
  bool carry(std::size_t bytes) const { return bytes <= most_bytes(); }

  // The header for a block of so many `bytes`, and then the block at `data` if it is short.
  void send(int peer, std::uint64_t signature, const std::byte* data, std::size_t bytes) const;
  // Returns whether all of it has come.
  bool receive(int peer, std::span<std::byte> block) const;
  // Once all is sent and received, and before the stream goes on.
  void move_along_rings() const;

 private:
  cuda::KernelState& state() const { return *reinterpret_cast<cuda::KernelState*>(launch_.state); }
  cuda::RingPosition position() const;

  cuda::PacketLaunch launch_;
  std::uint64_t group_;
};

}  // namespace accl::runtime
