#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "base/numbers.h"

// The interface that each transport implements. A link only carries frames to one peer; matching,
// credits, grants and acknowledgements are the Messenger's, and so are the same on all transports.
namespace accl::transport {

// Raised with any change to what ranks send each other, or keep in shared memory.
inline constexpr std::uint32_t kProtocolVersion = 9;

using PeerId = std::uint64_t;
inline constexpr PeerId kAnyPeer = 0;

// Channels have separate credits and never match each other's messages.
enum class Channel : std::uint8_t { kPlan, kHostTransfer, kDeviceTransfer };
inline constexpr std::size_t kChannelCount = 3;

enum class FrameKind : std::uint8_t {
  kEager,    // A whole message.
  kOffer,    // Announces a message that waits for a grant.
  kGrant,    // Its receiver is ready.
  kData,     // Part of a granted message.
  kAck,      // All of it has landed.
  kPulse,    // The granted messages that it lists are landing, or queued behind one that is.
  kCredit,   // Room for more eager messages.
  kControl,  // A note between the ranks of a group, outside any channel.
  kClosed,   // The sender is not, or no longer, in the group.
  kLink,     // Between the two ends of a link. No listener is given one.
};

// What the two sides of a message compare. The transport does not interpret it.
using Label = std::array<std::uint64_t, 2>;

struct Frame {
  FrameKind kind = FrameKind::kEager;
  Channel channel = Channel::kPlan;
  std::uint16_t link_bits = 0;  // For the link's own use.
  std::uint32_t length = 0;     // Of the payload that follows.
  std::uint64_t group = 0;
  std::uint64_t tag = 0;
  std::uint64_t message = 0;  // The sender's number for an offered message.
  std::uint64_t amount = 0;   // kOffer, kGrant: its size. kData: the offset. kCredit: bytes.
  Label label{};
};

// The largest payload of a frame other than kData.
inline constexpr std::size_t kMostNoteBytes = 32 * kKiB;

// Where a link delivers. These throw accl::Error for a frame that breaks the protocol.
class LinkListener {
 public:
  virtual ~LinkListener() = default;

  // Any frame but kData, in the order it was posted.
  virtual void on_note(const Frame& frame, std::span<const std::byte> payload) = 0;
  // Where these bytes of a message belong, or null if they are no longer wanted. The answer holds
  // until Link::await_writers(), or in memory that the link may register, until Link::revoke().
  virtual std::byte* landing(std::uint64_t message, std::uint64_t offset, std::size_t bytes) = 0;
  virtual void landed(std::uint64_t message, std::size_t bytes) = 0;
};

// When a link next needs Link::progress for the sake of what it has queued.
enum class Attention : std::uint8_t { kNone, kOnEvent, kSoon };

// What has passed between this rank and a peer.
struct Traffic {
  std::uint64_t sent_bytes = 0;  // Of messages, without frames and notes.
  std::uint64_t received_bytes = 0;
  std::uint64_t saved_bytes = 0;  // Of those sent, what compression has kept off the wire.
  std::uint64_t reconnects = 0;   // TCP connections that broke, and whose work went to others.
  std::size_t connections = 0;    // That this end sends data on just now.
  // Of granted messages that have landed whole, and the time in which one was awaited.
  std::uint64_t granted_bytes = 0;
  std::uint64_t granted_nanoseconds = 0;
};

// No method blocks, and post() and write() never call the listener. One thread at a time uses a
// link. Memory that a transport may register, or let its peer read, is given to it when it is made.
class Link {
 public:
  virtual ~Link() = default;

  // Queues a note behind earlier ones. The payload is copied.
  virtual void post(const Frame& frame, std::span<const std::byte> payload) = 0;
  // Queues a granted message, to go as kData frames in any order. `data` stays valid until the
  // peer has acknowledged the message or it is withdrawn, so that it can be sent again.
  virtual void write(std::uint64_t message, std::span<const std::byte> data) = 0;
  // After this the link does not touch the message's data, and no false byte of it lands.
  virtual void withdraw(std::uint64_t message) = 0;
  // The same, for a message that the peer has acknowledged, so that none of it is under way.
  virtual void retire(std::uint64_t message) { withdraw(message); }
  // Returns once no other thread writes to where landing() pointed. Even a message that has landed
  // needs this, since a peer can complete it by sending some bytes twice.
  virtual void await_writers(std::uint64_t /*message*/) {}
  // For a granted message that is no longer wanted. After this, the peer does not write there
  // either.
  virtual void revoke(std::uint64_t message) { await_writers(message); }
  // Tells a link that connects on first use that a message is awaited.
  virtual void expect() = 0;

  // Moves what it can, and returns whether anything moved. Throws accl::Error once the peer is
  // lost and all that it sent has been delivered.
  virtual bool progress(LinkListener& listener) = 0;
  virtual Attention attention() const = 0;
  // Whether every note posted would still reach the peer if this process ended now.
  virtual bool flushed() const = 0;
  // Whether notes that were posted may never leave. flushed() can hold even then, since there is no
  // point in waiting.
  virtual bool is_broken() const { return false; }
  // As flushed(), even if the network has dropped some of them. This takes a round trip or more.
  virtual bool delivered() const { return flushed(); }
  // What has been tried, while the peer's host has not answered at all. Otherwise empty.
  virtual std::string obstacle() const { return {}; }
  // Whether this end of a message larger than kMostNoteBytes may lie in the GPU memory that the
  // network was given, wherever the other end does. Once true, it stays so.
  virtual bool reaches_gpu() const { return false; }
  // Adds what only the link knows.
  virtual void count(Traffic& /*traffic*/) const {}
};

// Takes a link that a peer has opened.
using Adopter = std::function<void(PeerId, std::unique_ptr<Link>)>;

}  // namespace accl::transport
