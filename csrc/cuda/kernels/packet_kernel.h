#pragma once

#include <cstdint>

#include "plan_kernel.h"

// What the packet kernel and the host agree on.
//
// It runs small calls in one hop. Each rank writes lines of 16 bytes into a ring that only one peer
// reads, and each half of a line holds 4 bytes of data and a flag that counts the ring's laps. A
// call's first line holds its signature, and no kernel ends before it has seen every peer's.
//
// So a rank is never more than one launch ahead of a peer, and a ring that holds two needs no other
// flow control. Calls take the same lines however they are grouped into launches.
namespace accl::cuda {

inline constexpr unsigned kPacketThreads = 512;
inline constexpr unsigned kMostFusedCalls = 64;
inline constexpr unsigned kLineBytes = 16;
inline constexpr unsigned kHeaderLines = 8;
// A warp moves a tile, and each of its threads two lines.
inline constexpr unsigned kTileBytes = 512;
inline constexpr unsigned kTileLines = 64;

// What a plan of one hop has a rank do. The masks are of places, this rank's too.
struct Hop {
  std::uint16_t to;
  std::uint16_t from;
  bool has_input_for_each : 1;
  bool has_output_for_each : 1;
  bool reduces : 1;
};

struct PacketCall {
  std::uint64_t input;
  std::uint64_t output;
  std::uint64_t block_bytes;
  std::uint64_t signature;
  std::uint32_t first_line;  // Both count from the launch's first.
  std::uint16_t first_tile;
  Hop hop;
  Element element;
  Fold fold;
  std::uint8_t divisor;
};

// The line with the first or the second 8 bytes of a thread's 16, counted from its call's first.
ACCL_ON_BOTH inline std::uint32_t data_line(unsigned tile, unsigned lane, bool is_second) {
  return kHeaderLines + (tile * kTileLines) + (is_second ? kWarp : 0) + lane;
}

ACCL_ON_BOTH inline std::uint64_t packet_header(std::uint64_t signature, std::uint64_t bytes) {
  return signature ^ bytes;
}

// It is the same in all of a group's rings.
struct RingPosition {
  std::uint32_t line;
  std::uint32_t lap;
};

struct PacketLine {
  std::uint32_t offset;  // In its ring.
  std::uint32_t flag;
};

struct PacketLaunch {
  ACCL_ON_BOTH RingPosition after(RingPosition start, std::uint32_t count) const {
    const bool wraps = start.line + count >= ring_lines;
    return {start.line + count - (wraps ? ring_lines : 0), start.lap + (wraps ? 1 : 0)};
  }
  ACCL_ON_BOTH PacketLine line_at(RingPosition start, std::uint32_t index) const {
    const RingPosition at = after(start, index);
    return {at.line * kLineBytes, (first_flag + at.lap) | 1U << 31};
  }
  ACCL_ON_BOTH unsigned wrapped(unsigned peer) const { return peer >= ranks ? peer - ranks : peer; }
  // The ring that a peer writes.
  ACCL_ON_BOTH std::uint64_t inbox(unsigned peer) const {
    const std::uint32_t offset = wrapped(peer + ranks - place - 1) * ring_lines * kLineBytes;
    return inboxes + offset;
  }

  std::uint64_t sync_flags;
  std::uint64_t state;
  std::uint64_t timeout_ns;
  std::uint32_t call;
  std::uint32_t first_flag;  // Differs between groups, so that no stale line can pass.
  std::uint32_t ring_lines;
  std::uint32_t lines;       // That its calls take.
  std::uint32_t most_bytes;  // A longer block of an all_to_all is left to the plan kernel.
  std::uint16_t tiles;
  std::uint8_t calls;
  std::uint8_t place;
  std::uint8_t ranks;
  bool is_listed;  // Then it has one call, whose blocks are in the lists.
  bool checks_abort;
  std::uint64_t inboxes;
  std::uint64_t outboxes[kMostPeers];
};

// A launch pays for the size of its arguments. The short ones are the start of the long ones.
struct ShortPacketArguments {
  PacketLaunch launch;
  PacketCall call;
};

struct PacketLists {
  ListedBlock inputs[kMostPeers];
  ListedBlock outputs[kMostPeers];
};

struct PacketArguments {
  PacketLaunch launch;
  PacketCall calls[kMostFusedCalls];
  PacketLists lists;
};

// Of the plan kernel, whose first block also moves the short blocks of an all_to_all if `plan` has
// `packet_bytes`.
struct LoneArguments {
  PlanArguments plan;
  PacketLaunch launch;
  PacketCall call;
  PacketLists lists;
};

static_assert(sizeof(PacketArguments) <= 4096, "the most that older GPUs take");

}  // namespace accl::cuda
