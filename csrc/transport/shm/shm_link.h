#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "transport/core/link.h"
#include "transport/shm/arena.h"
#include "transport/shm/doorbell.h"

namespace accl::transport {

// What a rank holds of another on its host.
struct Neighbour {
  Neighbour(const Fd& arena_memory, Fd waker)
      : arena(arena_memory), doorbell(arena.asleep(), std::move(waker)) {}

  Arena arena;
  Doorbell doorbell;
  // Carries descriptors, and tells of the peer's death by closing.
  std::unique_ptr<Socket> socket;
  bool gone = false;
};

// Frames through a ring in shared memory for each direction. Data that already lies in the sender's
// arena goes by reference, and is copied only once.
class ShmLink final : public Link {
 public:
  static constexpr std::size_t kMostRingBytes = 512 * kKiB;
  static constexpr std::size_t kLeastRingBytes = 64 * kKiB;
  // The size of the memory for a pair of rings.
  static std::size_t memory_bytes(std::size_t ring_bytes);

  // The two ends pass opposite values of `first`.
  ShmLink(const Fd& memory, std::size_t ring_bytes, bool first, const Arena& own,
          std::shared_ptr<Neighbour> peer);

  void post(const Frame& frame, std::span<const std::byte> payload) override;
  void write(std::uint64_t message, std::span<const std::byte> data) override;
  void withdraw(std::uint64_t message) override;
  // The link was connected when the group formed.
  void expect() override {}
  bool progress(LinkListener& listener) override;
  Attention attention() const override {
    return notes_.empty() ? Attention::kNone : Attention::kOnEvent;
  }
  bool flushed() const override { return notes_.empty(); }

 private:
  struct Cursors {
    alignas(kCacheBlock) std::atomic<std::uint64_t> written;
    alignas(kCacheBlock) std::atomic<std::uint64_t> read;
  };
  struct Ring {
    Cursors* cursors = nullptr;
    std::byte* data = nullptr;
    std::uint64_t position = 0;  // This end's own cursor.
  };
  struct Note {
    Frame frame;
    std::vector<std::byte> payload;
  };
  struct Bulk {
    std::uint64_t message = 0;
    std::span<const std::byte> data;
    std::size_t sent = 0;
  };

  bool try_put(Frame frame, std::span<const std::byte> payload);
  bool put_next_piece(Bulk& bulk);
  bool send_queued();
  bool take_frames(LinkListener& listener);
  void deliver(const Frame& frame, std::span<const std::byte> payload, LinkListener& listener);

  Mapping mapping_;
  std::size_t ring_bytes_;
  const Arena& own_;
  std::shared_ptr<Neighbour> peer_;
  Ring out_;
  Ring in_;
  std::uint64_t known_read_ = 0;  // Of out_. Read again only when the ring seems full.
  std::deque<Note> notes_;
  std::deque<Bulk> bulk_;
};

}  // namespace accl::transport
