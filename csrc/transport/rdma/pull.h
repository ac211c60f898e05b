#pragma once

#include <cstdint>

#include "transport/core/link.h"
#include "transport/rdma/queue_pair.h"

// How large messages move. The receiver cuts a message into pieces, and pulls each over one of its
// data QPs: connections that it opens for this alone. The sender answers with an RDMA write and
// then a Delivery, which arrives after the data. So only the receiver decides where data may land,
// and it can end all writes at once by closing a data QP.
//
// A piece that no data QP or slot can take is asked for by note instead, and comes back in notes.
// That is slow, but needs nothing that another peer could be holding.
namespace accl::transport::rdma {

// The pulls that a data QP may have unanswered.
inline constexpr std::size_t kDataQpWindow = 4;
static_assert(kDataQpWindow <= QueuePair::kCells);

struct Piece {
  enum Flag : std::uint8_t {
    kGranted = 1,     // The pull stands for the receiver's grant, which is not sent.
    kOnGpu = 2,       // It lands in GPU memory.
    kDataQpOnly = 4,  // One end's CPU cannot touch it.
  };

  std::uint64_t message = 0;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  std::uint64_t flags = 0;
};

struct Pull {
  Piece piece;
  std::uint64_t address = 0;
  std::uint64_t key = 0;
};

// Answers a data QP's oldest pull.
struct Delivery {
  std::uint16_t is_declined = 0;
  // If not zero, what was written is the piece's code, of that codec::Width and so many bytes.
  std::uint16_t width = 0;
  std::uint32_t coded_bytes = 0;
};

// The notes of this protocol: frames of kind kLink, with these in link_bits.
enum class PullNote : std::uint8_t {
  kHave,  // Here is a message, of `amount` bytes, that was not granted.
  kAsk,   // Send the Piece in the payload by note.
  // These answer the oldest kAsk, unless kData frames do.
  kGone,       // Its message has been withdrawn.
  kUseDataQp,  // It is in GPU memory.
};

inline Frame pull_note(PullNote kind) {
  return {.kind = FrameKind::kLink, .link_bits = static_cast<std::uint16_t>(kind)};
}

// Tells how long something has been waited for.
class Wait {
 public:
  bool has_lasted(Clock::duration limit) {
    const Clock::time_point now = Clock::now();
    if (!since_) since_ = now;
    return now - *since_ >= limit;
  }
  void end() { since_.reset(); }

 private:
  std::optional<Clock::time_point> since_;
};

}  // namespace accl::transport::rdma
