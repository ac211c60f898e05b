#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "base/mapping.h"
#include "base/numbers.h"
#include "cuda/peer_memory.h"
#include "plan/plan.h"
#include "runtime/call.h"

// A group's shared memory on one host: for each rank, the words that only it writes, and the small
// slots that alone guarantee the group's progress.
namespace accl::runtime {

// How far a rank has come: a call's number, and a count of its slices. It only grows, and must
// be set at least once in 2^31 calls.
class alignas(kCacheBlock) Mark {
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
struct alignas(kCacheBlock) Notice {
  std::atomic<std::uint64_t> call;
  Signature signature;
  Tally tally;
  std::atomic<std::uint64_t> blame;  // Whom the rank has waited for in this call: see Waits.
};

struct LaneMarks {
  // Two suffice: no rank ends a call before all have announced it, and so have ended the last.
  std::array<Notice, 2> notices;
  // The tally over all hosts, which the host's first rank posts.
  std::array<Notice, 2> totals;
  std::array<Mark, plan::kSignalChannels> signals;
  Mark retired;  // Slices whose slots this rank has done with, on all ranks of the host.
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

class Board {
 public:
  static constexpr std::uint32_t kSlots = 4;
  static constexpr std::size_t kSlotBytes = 248 * kKiB;

  static std::size_t bytes_for(std::size_t ranks) { return ranks * kRankBytes; }

  Board(const Fd& memory, std::size_t ranks) : mapping_(memory, bytes_for(ranks)) {}

  LaneMarks& marks(int local, Lane lane) const {
    return header(local).lanes[static_cast<std::size_t>(lane)];
  }
  // Set before a rank that has failed puts its large slots to another use.
  std::atomic<bool>& failed(int local) const { return header(local).failed; }
  // Set once a rank has ended its calls for good, and so touches no one's slots again.
  std::atomic<bool>& stopped(int local) const { return header(local).stopped; }
  Postings& postings(int local) const { return header(local).postings; }
  std::byte* slots(int local) const {
    return mapping_.bytes().data() + (local * kRankBytes) + kHeaderBytes;
  }

 private:
  struct Header {
    std::array<LaneMarks, kLaneCount> lanes;
    alignas(kCacheBlock) std::atomic<bool> failed;
    std::atomic<bool> stopped;
    Postings postings;
  };
  static constexpr std::size_t kHeaderBytes = 28 * kKiB;
  static constexpr std::size_t kRankBytes = kHeaderBytes + (kSlots * kSlotBytes);
  static_assert(sizeof(Header) <= kHeaderBytes && kRankBytes < kMiB);

  Header& header(int local) const { return mapping_.at<Header>(local * kRankBytes); }

  Mapping mapping_;
};

}  // namespace accl::runtime
