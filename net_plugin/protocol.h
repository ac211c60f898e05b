#pragma once

#include <algorithm>
#include <cstdint>

#include "abi/common.h"
#include "transport/core/link.h"

// The n-th send of one of NCCL's connections goes to its n-th receive. Connections share a link.
//
// NCCL keeps few messages in flight, so a sender cannot afford to ask before it sends. It may run
// a window ahead of the receives that it knows of, and the receiver keeps what comes too early.
//
// A frame's `group` is the number that its recipient gave the connection.
//
//   kControl  `tag` is a ControlKind
//   kEager    small message number `message`
//   kData     part of a large one; `message` is an Envelope
//   kAck      large message number `message` has arrived, and `amount` receives have been posted
//   kOffer    asks for a kCredit once more than `amount` receives have been posted
//   kCredit   `amount` receives have been posted
//   kClosed   the connection is closed, or was refused
namespace accl::plugin {

using transport::Frame;
using transport::FrameKind;

// Raised with any change to the above, or to the handle.
inline constexpr std::uint8_t kPluginProtocol = 1;

// kOpen and kOpened carry their sender's number for the connection in `message`, and its name as
// payload.
enum ControlKind : std::uint8_t {
  kOpen,  // To listener number `amount`.
  kOpened,
  kPing,
  kPong,
};

inline constexpr std::size_t kMostMessageBytes = 1024 * kMiB;
inline constexpr std::size_t kWindowBytes = 4 * kMiB;

constexpr bool is_small(std::size_t bytes) { return bytes <= transport::kMostNoteBytes; }

// What a message takes of the window.
constexpr std::size_t cost_of(std::size_t bytes) { return std::max(bytes, kKiB); }

// Data can overtake notes, so a large message's number on the link says all that there is to know.
struct Envelope {
  static constexpr std::uint64_t kConnections = 1 << 20;
  static constexpr std::uint64_t kSequences = 1 << 13;
  static_assert(kSequences > (kWindowBytes / cost_of(0)) + (2 * abi::kRequestsPerComm));

  std::uint64_t connection = 0;
  std::uint64_t sequence = 0;  // Travels modulo kSequences.
  std::size_t bytes = 0;

  constexpr std::uint64_t pack() const {
    return (((bytes * kSequences) + (sequence % kSequences)) * kConnections) + connection;
  }
  static constexpr Envelope unpack(std::uint64_t message) {
    return {message % kConnections, message / kConnections % kSequences,
            message / kConnections / kSequences};
  }
};
static_assert(Envelope::unpack(Envelope{.bytes = kMostMessageBytes}.pack()).bytes ==
              kMostMessageBytes);

}  // namespace accl::plugin
