#include "transport/socket/contact.h"

#include <algorithm>

#include "base/settings.h"

namespace accl::transport {
namespace {

constexpr std::size_t kMostAddresses = 255;
// Of a compact contact.
constexpr int kHasRdmaBit = 1;
constexpr int kIsAdvertisedBit = 2;

}  // namespace

std::optional<Endpoint> Endpoint::advertised(std::uint16_t port) {
  const Advertisement setting = advertise_setting();
  if (setting.host.empty()) return {};
  try {
    const std::vector<Address> addresses = resolve(setting.host);
    const auto v4 = std::ranges::find_if(addresses, &Address::is_v4);
    return Endpoint{v4 != addresses.end() ? *v4 : addresses.at(0), setting.outer_port(port)};
  } catch (const Error& error) {
    throw error.reworded(concat("ACCL_ADVERTISE: ", error.what()));
  }
}

std::size_t packed_size(const Address& address) { return address.is_v4() ? 5 : 17; }

void put_packed(WireWriter& writer, const Address& address) {
  writer.put(static_cast<std::uint8_t>(address.is_v4()))
      .append(bytes_of(address.bytes).last(packed_size(address) - 1));
}

Address get_packed(WireReader& reader) {
  Address address;
  if (reader.get<std::uint8_t>() != 0) address.bytes[10] = address.bytes[11] = 0xff;
  for (std::uint8_t& byte : std::span(address.bytes).last(packed_size(address) - 1)) {
    byte = reader.get<std::uint8_t>();
  }
  return address;
}

Reach Contact::reach() const {
  if (addresses.empty()) return Reach::kNone;
  return std::ranges::all_of(addresses, &Address::is_loopback) ? Reach::kLoopback : Reach::kNetwork;
}

Contact Contact::read(WireReader& reader) {
  Contact contact{.port = reader.get<std::uint16_t>()};
  contact.addresses.resize(reader.get_below(kMostAddresses + 1));
  for (Address& address : contact.addresses) address = reader.get<Address>();
  contact.no_rdma = reader.get_text();
  contact.takes_no_calls = reader.get<std::uint8_t>() != 0;
  contact.has_seen_nat = reader.get<std::uint8_t>() != 0;
  if (reader.get<std::uint8_t>() != 0) {
    contact.advertised = {get_packed(reader), reader.get<std::uint16_t>()};
    contact.rendezvous_port = reader.get<std::uint16_t>();
  }
  return contact;
}

void Contact::write(WireWriter& writer) const {
  const auto listed = std::span(addresses).first(std::min(addresses.size(), kMostAddresses));
  writer.put(port).put(static_cast<std::uint32_t>(listed.size()));
  for (const Address& address : listed) writer.put(address);
  writer.put_text(no_rdma);
  for (const bool flag : {takes_no_calls, has_seen_nat, advertised.has_value()}) {
    writer.put(static_cast<std::uint8_t>(flag));
  }
  if (!advertised) return;
  put_packed(writer, advertised->address);
  writer.put(advertised->port).put(rendezvous_port);
}

Contact Contact::read_compact(WireReader& reader) {
  Contact contact{.secret = reader.get<Token>(), .port = reader.get<std::uint16_t>()};
  const auto bits = reader.get<std::uint8_t>();
  if ((bits & kHasRdmaBit) == 0) contact.no_rdma = kUnknownLack;
  if ((bits & kIsAdvertisedBit) != 0) {
    contact.advertised = {get_packed(reader), reader.get<std::uint16_t>()};
  }
  contact.addresses.resize(reader.get<std::uint8_t>());
  for (Address& address : contact.addresses) address = get_packed(reader);
  return contact;
}

void Contact::write_compact(WireWriter& writer, std::size_t room) const {
  require(room >= kLeastCompactBytes, "a compact contact has room for an address");
  WireWriter head;
  const int bits = (no_rdma.empty() ? kHasRdmaBit : 0) | (advertised ? kIsAdvertisedBit : 0);
  head.put(secret).put(port).put(static_cast<std::uint8_t>(bits));
  if (advertised) {
    put_packed(head, advertised->address);
    head.put(advertised->port);
  }
  room -= head.bytes().size() + 1;
  WireWriter packed;
  std::uint8_t count = 0;
  for (const Address& address : addresses) {
    if (count == kMostAddresses || packed.bytes().size() + packed_size(address) > room) continue;
    put_packed(packed, address);
    ++count;
  }
  writer.append(head.bytes()).put(count).append(packed.bytes());
}

}  // namespace accl::transport
