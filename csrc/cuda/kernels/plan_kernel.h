#pragma once

#include <cstdint>

#include "sync_flags.h"

// What the plan kernel and the host agree on. Addresses are plain numbers, as the driver's are.
//
// Each thread block runs the whole plan on its own column of every chunk, through its own part of
// the GPU slots, and signals only to the block of the same number on its peers. A block ends once
// they have all done with its slots, so every kernel starts with free ones.
namespace accl::cuda {

inline constexpr int kPlanThreads = 512;
inline constexpr int kMostPeers = 16;
inline constexpr int kMostBlocks = 64;
// A call with host stages runs two sets of blocks at once, so there are two sets of slots and
// flags.
inline constexpr int kBanks = 2;
inline constexpr unsigned kColumnUnit = 128;
// Less work than this for a block is not worth its flags.
inline constexpr unsigned kLeastColumnBytes = 16 * 1024;
inline constexpr unsigned kMostKernelSlices = (1U << 22) - 2;

enum class Code : std::uint8_t {
  kCopy,
  kScale,
  kReduce,
  kSignal,
  kWait,
  kBarrier,  // What follows touches memory that another warp may still be using.
};

enum class Where : std::uint8_t { kInput, kOutput, kHostSlot, kGpuSlot, kPeerInput, kPeerOutput };

struct alignas(8) Operand {
  Where where;
  std::uint8_t place;  // On the host, of the rank that owns the memory.
  std::uint16_t block;
  std::uint32_t chunk;
};

struct alignas(16) Instruction {
  Code code;
  std::uint8_t division;  // An index into Arithmetic::divisors.
  std::uint8_t sources;
  std::uint8_t targets;
  std::uint16_t channel;
  std::uint16_t peers;  // A wait's, as a mask of places.
  std::uint32_t chunks;
  std::uint32_t first_operand;  // The extent, then the sources, then the targets.
};

// A range of instructions, and the slices to run it on.
struct Pass {
  std::uint64_t script;
  std::uint32_t words;
  std::uint32_t instructions;  // The operands follow these.
  std::uint32_t begin;
  std::uint32_t end;
  std::uint32_t slices;
  std::uint32_t cells;
  std::uint64_t offset;
  std::uint64_t slice_bytes;
  std::uint64_t chunk_bytes;
  std::uint64_t last_chunk_bytes;
};

struct ListedBlock {
  std::uint64_t address;
  std::uint64_t bytes;
};

// A call's input or output: equal blocks one after another, or a list.
struct Side {
  std::uint64_t address;
  std::uint64_t stride;
  std::uint64_t list;
};

enum class Element : std::uint8_t {
  kInt8,
  kUInt8,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};
enum class Fold : std::uint8_t { kSum, kProduct, kMin, kMax, kAnd, kOr, kXor };

struct Arithmetic {
  Element element;
  Fold fold;
  float divisors[4];  // For each plan::Division.
  double factor;
  std::uint64_t integer_factor;
};

// What one peer's block has told this one.
struct alignas(32) Inbox {
  std::uint64_t greeting;  // A hash of the call, which must be what this rank expects.
  std::uint64_t progress;  // The call's number, a slice and a channel. See also Handshake::end.
  std::uint64_t input;     // Its registered buffers, as this rank addresses them, or zero.
  std::uint64_t output;
};

inline constexpr int kProbeWords = 32;

// One rank's flags for one group, in its GPU's memory.
struct Page {
  Inbox inboxes[kBanks * kMostBlocks][kMostPeers];
  std::uint64_t calls[kBanks * kMostBlocks][kMostPeers];  // That each block has run with each peer.
  std::uint64_t has_given_up[kBanks * kMostBlocks];
  // For checking peer access: what peers read, what we read of them, and what they wrote.
  std::uint64_t shown[kProbeWords];
  std::uint64_t fetched[kMostPeers][kProbeWords];
  std::uint64_t received[kMostPeers][kProbeWords];
};

struct PlanArguments {
  Pass pass;
  Pass registered;  // Run instead if it has slices, and every rank offers its buffers.
  Side input;
  Side output;
  std::uint64_t block_bytes;
  Arithmetic arithmetic;

  std::uint64_t signature;
  std::uint64_t first_number;  // Differs between groups, so that no stale flag can pass.
  std::uint64_t timeout_ns;
  std::uint64_t sync_flags;
  std::uint64_t state;
  std::uint64_t refusal;  // If not zero, the cut kernel's. After one, the call waits for its abort.
  std::uint32_t call;     // If not zero, the kernel logs it.
  std::uint16_t peers;    // Empty if the stream, and not the kernel, does the waiting.
  std::uint8_t place;
  bool uneven;
  bool forwards;  // Whether some GPUs are not linked, so that others pass their data on.
  bool pushes;    // Whether it writes to its peers' slots.
  bool one_gpu;   // Whether the peers are all on this GPU, which makes fences cheaper.

  // Whether a call that needs the CPU may have been given up just before.
  bool checks_abort;

  // In an all_to_all, blocks of up to `packet_bytes` go in packets. Slots have `columns`, but a
  // pair uses only as many as its data fills.
  std::uint32_t packet_bytes;
  std::uint8_t columns;
  std::uint8_t columns_with[kMostPeers];

  std::uint64_t pages[kMostPeers];
  std::uint64_t gpu_slots[kMostPeers];
  std::uint64_t host_slots[kMostPeers];
  // This rank's buffers as each peer addresses them, or zeros if they are not registered.
  std::uint64_t offered_inputs[kMostPeers];
  std::uint64_t offered_outputs[kMostPeers];
};

inline constexpr int kStoreWords = 256;

// Writes `words`, or if there is a source, copies as many from there.
struct StoreArguments {
  std::uint64_t target;
  std::uint64_t source;
  std::uint64_t count;
  std::uint64_t words[kStoreWords];
};

}  // namespace accl::cuda
