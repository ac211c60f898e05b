#include "runtime/exec/host_packets.h"

#include <algorithm>
#include <cstring>

#include "base/numbers.h"
#include "cuda/staging/slice_pipe.h"

namespace accl::runtime {
namespace {

// Each half of a line is one word: so much data, and then the flag.
constexpr std::size_t kHalfBytes = sizeof(std::uint32_t);

std::uint64_t& half_of(std::uint64_t ring, cuda::PacketLine line, std::size_t offset) {
  return reinterpret_cast<std::uint64_t*>(ring + line.offset)[offset / kHalfBytes % 2];
}

// The line of the data at `offset` in a block, counted from the call's first.
std::uint32_t line_for(std::size_t offset) {
  const std::size_t pair = offset % cuda::kTileBytes / (2 * kHalfBytes);
  return cuda::data_line(offset / cuda::kTileBytes, pair / 2, pair % 2 != 0);
}

}  // namespace

cuda::RingPosition HostPackets::position() const {
  return {cuda::load_flag(state().line), cuda::load_flag(state().lap)};
}

void HostPackets::send(int peer, std::uint64_t signature, const std::byte* data,
                       std::size_t bytes) const {
  const cuda::RingPosition start = position();
  const auto write = [&](std::uint32_t index, std::size_t offset, std::uint32_t value) {
    const cuda::PacketLine line = launch_.line_at(start, index);
    cuda::store_flag(half_of(launch_.outboxes[peer], line, offset),
                     value | (std::uint64_t{line.flag} << 32));
  };
  const std::uint64_t header = cuda::packet_header(hash_of(signature, group_), bytes);
  write(0, 0, header);
  write(0, kHalfBytes, header >> 32);
  if (!carry(bytes)) return;
  // A kernel's thread waits for both of its lines.
  for (std::size_t offset = 0; offset < round_up(bytes, 4 * kHalfBytes); offset += kHalfBytes) {
    std::uint32_t value = 0;
    if (offset < bytes) std::memcpy(&value, data + offset, std::min(kHalfBytes, bytes - offset));
    write(line_for(offset), offset, value);
  }
}

bool HostPackets::receive(int peer, std::span<std::byte> block) const {
  const cuda::RingPosition start = position();
  for (std::size_t offset = 0; offset < block.size(); offset += kHalfBytes) {
    const cuda::PacketLine line = launch_.line_at(start, line_for(offset));
    const std::uint64_t half = cuda::load_flag(half_of(launch_.inbox(peer), line, offset));
    if (half >> 32 != line.flag) return false;
    std::memcpy(&block[offset], &half, std::min(kHalfBytes, block.size() - offset));
  }
  return true;
}

void HostPackets::move_along_rings() const {
  const cuda::RingPosition next = launch_.after(position(), launch_.lines);
  cuda::store_flag(state().line, next.line);
  cuda::store_flag(state().lap, next.lap);
}

}  // namespace accl::runtime
