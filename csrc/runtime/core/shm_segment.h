#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "base/mapping.h"
#include "base/numbers.h"
#include "cuda/kernels/mailbox_kernel.h"
#include "cuda/staging/peer_memory.h"
#include "plan/plan.h"
#include "runtime/core/call.h"
#include "runtime/core/membership.h"
#include "runtime/core/rank_gpu.h"
#include "transport/shm/shm_link.h"

// A group's shared memory on one host: for each rank, the words that only it writes, and the small
// slots that alone guarantee the group's progress. Behind those lie the mailboxes of CUDA
// transfers, which take no memory until they are used.
namespace accl::runtime {

// How far a rank has come: a call's number, and a count of its slices. It only grows, and must
// be set at least once in 2^31 calls.
class alignas(kCacheBlock) SeqFlag {
 public:
  void set(std::uint64_t call, std::uint32_t slices) {
    value_.store(pack(call, slices), std::memory_order_release);
  }
  bool reached(std::uint64_t call, std::uint32_t slices) const {
    return static_cast<std::int64_t>(value_.load(std::memory_order_acquire) - pack(call, slices)) >=
           0;
  }

 private:
  static std::uint64_t pack(std::uint64_t call, std::uint32_t slices) {
    return (call << 32) | slices;
  }

  std::atomic<std::uint64_t> value_;
};

// What the ranks of a call pool before it may succeed.
struct Tally {
  std::uint64_t balance = 0;
  std::uint64_t without_pool = 0;  // Ranks that could not borrow large slots.

  void add(const Tally& other) {
    balance += other.balance;
    without_pool += other.without_pool;
  }
};

// A rank's announcement of a call. `call` is written last.
struct alignas(kCacheBlock) CallHeader {
  std::atomic<std::uint64_t> call;
  Signature signature;
  Tally tally;
  std::atomic<std::uint64_t> blame;  // Whom the rank has waited for in this call: see WaitTimer.
};

struct RankFlags {
  // Two suffice: no rank ends a call before all have announced it, and so have ended the last.
  std::array<CallHeader, 2> headers;
  // The tally over all hosts, which the host's first rank posts.
  std::array<CallHeader, 2> totals;
  std::array<SeqFlag, plan::kSignalChannels> signals;
  SeqFlag retired;  // Slices whose slots this rank has done with, on all ranks of the host.
};

// A registered buffer: see Registry. Its id is written last, and is zero while it is free.
struct Posting {
  // Written by the neighbour at that place, its id last.
  struct Answer {
    std::atomic<std::uint64_t> id;
    std::atomic<std::uint64_t> address;
  };

  std::atomic<std::uint64_t> id;
  cuda::Export memory;
  std::array<Answer, cuda::kMostPeers> answers;
};

struct alignas(kCacheBlock) Postings {
  std::atomic<std::uint64_t> version;  // Rises with each change.
  std::array<Posting, 48> all;
};

// Where neighbours may write their sends to a rank whose group has no channel: see TransferLinks.
struct alignas(kCacheBlock) Landing {
  std::atomic<bool> is_posted;  // Set once the next three are written.
  RankGpu gpu;
  cuda::Export memory;
  int page;
  // By place: whether this rank's latest offer of a transfer may go to that neighbour's landing.
  std::array<std::atomic<bool>, cuda::kMostPeers> can_write_to;
};

// How far a rank's thread has come in making the group's CUDA collectives, which may be far ahead
// of its stream.
struct alignas(kCacheBlock) Launches {
  SeqFlag made;
  std::atomic<bool> has_other_channels;
};

// It also reaches the neighbours' arenas. Every method that takes a rank takes one on this host.
class ShmSegment {
 public:
  using Neighbours = std::vector<std::shared_ptr<transport::Neighbour>>;

  static constexpr std::uint32_t kSlots = 4;
  static constexpr std::size_t kSlotBytes = 248 * kKiB;

  static std::size_t bytes_for(std::size_t ranks) {
    if (!have_mailboxes(ranks)) return ranks * kRankBytes;
    return first_mailbox(ranks) + (ranks * (ranks - 1) * cuda::kMailboxBytes);
  }

  ShmSegment(const Membership& members, const transport::Arena& arena)
      : members_(members), arena_(arena) {}

  // For start-up. The neighbours are by local index, and null for this rank.
  Neighbours& neighbours() { return neighbours_; }
  void map(const Fd& memory) {
    mapping_ = std::make_shared<Mapping>(memory, bytes_for(neighbours_.size()));
  }
  bool is_mapped() const { return mapping_ != nullptr; }
  const std::shared_ptr<const Mapping>& mapping() const { return mapping_; }

  const Membership& members() const { return members_; }
  RankFlags& flags(int rank, MemoryType memory) const {
    return header(rank).by_memory[static_cast<std::size_t>(memory)];
  }
  Postings& postings(int rank) const { return header(rank).postings; }
  Landing& landing(int rank) const { return header(rank).landing; }
  Launches& launches(int rank) const { return header(rank).launches; }
  std::byte* small_slots(int rank) const {
    return mapping_->bytes().data() + offset_of(rank) + kHeaderBytes;
  }
  const std::shared_ptr<transport::Neighbour>& neighbour(int rank) const {
    return neighbours_[members_.topology().local_index(rank)];
  }
  const transport::Arena& arena(int rank) const {
    return rank == members_.rank() ? arena_ : neighbour(rank)->arena;
  }

  // This one takes any rank of the group.
  bool has_mailbox(int peer) const {
    return have_mailboxes(neighbours_.size()) && peer != members_.rank() && members_.is_local(peer);
  }
  cuda::Mailbox& mailbox(int peer, bool sends) const;
  // Tells this rank's mailbox kernels.
  void set_health(std::uint64_t health) const;

  // The pinned slots of the group's channel, one ring after another. The channel owns them.
  void set_device_rings(std::span<std::byte> rings) { device_rings_ = rings; }
  std::span<std::byte> device_ring(int rank) const {
    const std::size_t bytes = device_rings_.size() / neighbours_.size();
    return device_rings_.subspan(members_.topology().local_index(rank) * bytes, bytes);
  }

  void ring_neighbours() const {
    transport::Doorbell::fence();
    for (const auto& neighbour : neighbours_) {
      if (neighbour) neighbour->doorbell.ring();
    }
  }

  // Before a rank that has failed puts its large slots to another use.
  void mark_failed() const;
  bool neighbour_failed() const;
  // Once a rank has ended its calls for good, and so touches no one's slots again.
  void mark_stopped() const;
  // Until then, one that was frozen in a call may wake up and use this rank's slots.
  bool neighbours_have_stopped() const;

 private:
  struct Header {
    std::array<RankFlags, kMemoryTypes> by_memory;
    alignas(kCacheBlock) std::atomic<bool> failed;
    std::atomic<bool> stopped;
    Postings postings;
    Landing landing;
    Launches launches;
  };
  static constexpr std::size_t kHeaderBytes = 28 * kKiB;
  static constexpr std::size_t kRankBytes = kHeaderBytes + (kSlots * kSlotBytes);
  static_assert(sizeof(Header) <= kHeaderBytes && kRankBytes < kMiB);

  static bool have_mailboxes(std::size_t ranks) { return ranks > 1 && ranks <= cuda::kMostPeers; }
  static std::size_t first_mailbox(std::size_t ranks) {
    return round_up(ranks * kRankBytes, cuda::kMailboxBytes);
  }
  std::size_t offset_of(int rank) const {
    return members_.topology().local_index(rank) * kRankBytes;
  }
  Header& header(int rank) const { return mapping_->at<Header>(offset_of(rank)); }

  const Membership& members_;
  const transport::Arena& arena_;
  Neighbours neighbours_;
  std::shared_ptr<const Mapping> mapping_;
  std::span<std::byte> device_rings_;
};

}  // namespace accl::runtime
