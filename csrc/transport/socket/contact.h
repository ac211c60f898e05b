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

// Where callers outside a NAT find a listener.
struct Endpoint {
  Address address;
  std::uint16_t port = 0;

  // Where ACCL_ADVERTISE says that this host's `port` is found, if it names an address. Throws if
  // that has none, or the port is not one of those that it maps.
  static std::optional<Endpoint> advertised(std::uint16_t port);
};

// An address without its prefix, in 5 bytes for IPv4 and 17 for IPv6.
std::size_t packed_size(const Address& address);
void put_packed(WireWriter& writer, const Address& address);
Address get_packed(WireReader& reader);

// Where a rank listens. All else that a link needs is exchanged over its first TCP connection.
struct Contact {
  // The least room that write_compact() takes: one address of either family, and its port.
  static constexpr std::size_t kLeastCompactBytes = 39;

  static constexpr std::string_view kUnknownLack = "has no usable RDMA device";

  Token secret;
  std::uint16_t port = 0;
  std::vector<Address> addresses;
  // Why the rank has no RDMA, as "has no RDMA device". Empty if it has.
  std::string no_rdma;
  std::optional<Endpoint> advertised;
  // Beside that, the outer number of the port that its host's groups meet on. Zero if it is not
  // mapped to another.
  std::uint16_t rendezvous_port = 0;
  bool takes_no_calls = false;  // By its own word.
  bool has_seen_nat = false;    // Its group's rendezvous has.

  Reach reach() const;

  // These leave out the secret, so that they may travel in the clear.
  static Contact read(WireReader& reader);
  void write(WireWriter& writer) const;

  // At most `room` bytes. It keeps the secret, the likeliest addresses, and of `no_rdma` only the
  // fact.
  static Contact read_compact(WireReader& reader);
  void write_compact(WireWriter& writer, std::size_t room) const;
};

// Finds a peer's contact.
using Directory = std::function<std::optional<Contact>(PeerId)>;

}  // namespace accl::transport
