#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/token.h"
#include "base/wire.h"
#include "transport/core/link.h"
#include "transport/socket/address.h"

namespace accl::transport {

// From how far a rank can be called over TCP. Each includes those before it.
enum class Reach : std::uint8_t { kNone, kLoopback, kNetwork };

// Where a rank listens. All else that a link needs is exchanged over its first TCP connection.
struct Contact {
  // The least room that write_compact() takes: one address of either family.
  static constexpr std::size_t kLeastCompactBytes = 37;

  static constexpr std::string_view kUnknownLack = "has no usable RDMA device";

  Token secret;
  std::uint16_t port = 0;
  std::vector<Address> addresses;
  // Why the rank has no RDMA, as "has no RDMA device". Empty if it has.
  std::string no_rdma;

  Reach reach() const;

  static Contact read(WireReader& reader);
  void write(WireWriter& writer) const;

  // At most `room` bytes. It keeps the likeliest addresses, and of `no_rdma` only the fact.
  static Contact read_compact(WireReader& reader);
  void write_compact(WireWriter& writer, std::size_t room) const;
};

// Finds a peer's contact.
using Directory = std::function<std::optional<Contact>(PeerId)>;

}  // namespace accl::transport
