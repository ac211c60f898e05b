#pragma once

#include <cstdint>

#include "transport/core/link.h"

// What the two ends of a TCP link tell each other, so that any connection can be replaced.
//
// Notes are copied anyway, so their sender keeps them until it has a receipt, and sends them again
// on the next connection. A note's *position* is the bytes of all notes before it, which lets the
// receiver skip those that it has had.
//
// Data is not copied, and must not land twice: its place may have been reused by then. So when a
// connection ends, each end stops reading it and says how far it got, and the other sends the rest.
//
// A kData frame whose `link_bits` are not zero is coded. They give the codec::Width, and `tag` the
// size of the data. It lands only once it is whole, so it is sent again from its start.
namespace accl::transport {

// The `link_bits` of a kLink frame. Only kNone and kEnded are notes, and have a position.
enum class TcpWord : std::uint8_t {
  kNone,  // The frame is for whoever uses the link.
  // Opens each direction of a connection. `tag` is the random number of the sender's link, and
  // `group` that of the recipient's, if it is known. `message` is a receipt, and `amount` the size
  // for the receive buffer. A caller that will send notes adds its Contact, to be called back.
  kGreeting,
  kResume,   // The next note on this connection is at position `message`.
  kReceipt,  // The notes before position `message` have arrived. If `amount` is 1, send one back.
  // `amount` bytes were taken from connection `message`, and no more will be. `tag` is 1 if the
  // sender opened it. Each end says this once.
  kEnded,
  kRetire,   // End this connection, which has carried its last data.
  kGoodbye,  // The sender's link is no more.
};

constexpr Frame frame_of(TcpWord word, Frame fields = {}) {
  fields.kind = FrameKind::kLink;
  fields.link_bits = static_cast<std::uint16_t>(word);
  return fields;
}

// A connection, as its caller describes it in the `purpose` of its Hello.
struct TcpPurpose {
  static constexpr std::uint32_t kSerials = 1U << 30;

  std::uint32_t serial = 0;  // Counts the caller's dials on this link.
  bool is_for_data = false;
  bool has_rdma = false;  // The caller. A callee may not have its contact.

  constexpr std::uint32_t pack() const {
    return (has_rdma ? 2 * kSerials : 0) + (serial % kSerials * 2) + (is_for_data ? 1 : 0);
  }
  static constexpr TcpPurpose unpack(std::uint32_t purpose) {
    return {purpose / 2 % kSerials, purpose % 2 != 0, purpose >= 2 * kSerials};
  }
};

}  // namespace accl::transport
