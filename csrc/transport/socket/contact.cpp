#include "transport/socket/contact.h"

#include <algorithm>

namespace accl::transport {
namespace {

constexpr std::size_t kMostAddresses = 255;

std::size_t packed_size(bool is_v4) { return is_v4 ? 4 : 16; }

}  // namespace

Reach Contact::reach() const {
  if (addresses.empty()) return Reach::kNone;
  return std::ranges::all_of(addresses, &Address::is_loopback) ? Reach::kLoopback : Reach::kNetwork;
}

Contact Contact::read(WireReader& reader) {
  Contact contact{.secret = reader.get<Token>(), .port = reader.get<std::uint16_t>()};
  contact.addresses.resize(reader.get_below(kMostAddresses + 1));
  for (Address& address : contact.addresses) address = reader.get<Address>();
  contact.no_rdma = reader.get_text();
  return contact;
}

void Contact::write(WireWriter& writer) const {
  const auto listed = std::span(addresses).first(std::min(addresses.size(), kMostAddresses));
  writer.put(secret).put(port).put(static_cast<std::uint32_t>(listed.size()));
  for (const Address& address : listed) writer.put(address);
  writer.put_text(no_rdma);
}

Contact Contact::read_compact(WireReader& reader) {
  Contact contact{.secret = reader.get<Token>(), .port = reader.get<std::uint16_t>()};
  if (reader.get<std::uint8_t>() == 0) contact.no_rdma = kUnknownLack;
  contact.addresses.resize(reader.get<std::uint8_t>());
  for (Address& address : contact.addresses) {
    const bool is_v4 = reader.get<std::uint8_t>() != 0;
    if (is_v4) address.bytes[10] = address.bytes[11] = 0xff;
    for (std::uint8_t& byte : std::span(address.bytes).last(packed_size(is_v4))) {
      byte = reader.get<std::uint8_t>();
    }
  }
  return contact;
}

void Contact::write_compact(WireWriter& writer, std::size_t room) const {
  require(room >= kLeastCompactBytes, "a compact contact has room for an address");
  room -= sizeof secret + sizeof port + 2;
  WireWriter packed;
  std::uint8_t count = 0;
  for (const Address& address : addresses) {
    const std::size_t size = packed_size(address.is_v4());
    if (count == kMostAddresses || packed.bytes().size() + 1 + size > room) continue;
    packed.put(static_cast<std::uint8_t>(address.is_v4()))
        .append(bytes_of(address.bytes).last(size));
    ++count;
  }
  writer.put(secret).put(port).put(static_cast<std::uint8_t>(no_rdma.empty()));
  writer.put(count).append(packed.bytes());
}

}  // namespace accl::transport
