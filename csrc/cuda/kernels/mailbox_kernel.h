#pragma once

#include <cstddef>
#include <cstdint>

#include "sync_flags.h"

// What the mailbox kernel and the host agree on.
//
// A small transfer within a host goes through a mailbox: a ring in shared memory for each sender
// and receiver. Either end is run by this kernel alone, or by the CPU in a batch that is too large
// for it, so the two need not agree on that.
//
// A record is a stamp and then the data. The stamp is written last, and is a hash of the record's
// position and of what the two sides must agree on.
namespace accl::cuda {

inline constexpr unsigned kMailboxThreads = 1024;
inline constexpr unsigned kMostMailboxFlows = 14;  // Each takes one of a block's barriers.
inline constexpr unsigned kMostMailboxTransfers = 28;
inline constexpr std::size_t kMailboxBytes = std::size_t{512} << 10;
inline constexpr std::size_t kMostMailBytes = std::size_t{128} << 10;
inline constexpr unsigned kStampBytes = 64;

// The values of MailboxEnd::health. A kernel waits while its group has failed, and then gives up.
inline constexpr std::uint64_t kGroupHasFailed = 1;
inline constexpr std::uint64_t kGroupIsGivenUp = 2;

// A kernel writes it in one store.
struct MailProgress {
  std::uint64_t position;  // Up to which an end has written or read. It never goes round.
  std::uint64_t records;
};

// The words that one rank writes. The last two are its CPU's.
struct alignas(128) MailboxEnd {
  MailProgress progress;
  std::uint64_t turn;  // How many uncaptured batches have ended, with large transfers too.
  alignas(128) std::uint64_t health;
};

// The ring follows it.
struct Mailbox {
  MailboxEnd receiver;
  MailboxEnd sender;
};

inline constexpr std::size_t kMailRingBytes = kMailboxBytes - sizeof(Mailbox);

struct MailRecord {
  // The next from `position` on. One that would cross the ring's end goes to its start.
  ACCL_ON_BOTH static MailRecord at(std::uint64_t position, std::uint64_t bytes) {
    const std::uint64_t size =
        (bytes + (2 * std::uint64_t{kStampBytes}) - 1) & ~(kStampBytes - 1ULL);
    const std::uint64_t offset = position % kMailRingBytes;
    if (offset + size <= kMailRingBytes) return {sizeof(Mailbox) + offset, position + size};
    return {sizeof(Mailbox), position + (kMailRingBytes - offset) + size};
  }

  ACCL_ON_BOTH bool fits(std::uint64_t read_up_to) const {
    return end - read_up_to <= kMailRingBytes;
  }
  ACCL_ON_BOTH std::uint64_t stamp(std::uint64_t signature) const { return signature ^ end; }

  std::uint64_t offset;  // Of its stamp, in the mailbox.
  std::uint64_t end;     // A position.
};

static_assert(2 * (kMostMailBytes + kStampBytes) <= kMailRingBytes,
              "an empty ring takes any record");

struct MailboxTransfer {
  std::uint64_t address;
  std::uint64_t bytes;
  std::uint64_t signature;
};

// The transfers of one direction.
struct MailboxFlow {
  std::uint64_t mailbox;
  std::uint64_t awaited_turn;  // Zero if it is known to have come.
  std::uint8_t first;
  std::uint8_t end;
  bool sends;
};

struct MailboxArguments {
  std::uint64_t sync_flags;
  std::uint64_t state;
  std::uint64_t timeout_ns;
  std::uint32_t call;
  std::uint32_t flow_threads;  // A last warp keeps the log.
  std::uint32_t flow_count;
  MailboxFlow flows[kMostMailboxFlows];
  MailboxTransfer transfers[kMostMailboxTransfers];
};

}  // namespace accl::cuda
