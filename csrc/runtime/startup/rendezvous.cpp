#include "runtime/startup/rendezvous.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <ranges>
#include <thread>

#include "base/settings.h"
#include "transport/local_socket.h"

namespace accl {
namespace runtime {
namespace {

using std::chrono::milliseconds;

constexpr std::uint32_t kIdMagic = 0x4c434341;
// What an id has left for addresses. An IPv4 one takes 5 bytes, and an IPv6 one 17.
constexpr std::size_t kIdAddressBytes = 96;
constexpr std::size_t kMostHostBytes = 96;
constexpr auto kTurn = milliseconds(20);
// Another job that starts at the same time may be holding the meeting port.
constexpr auto kPortPatience = milliseconds(10000);

std::size_t packed_size(const transport::Address& address) { return address.is_v4() ? 4 : 16; }

// The first of `addresses`, as many as an id has room for.
std::vector<transport::Address> those_that_fit(const auto& addresses) {
  std::vector<transport::Address> fitting;
  std::size_t bytes = 0;
  for (const transport::Address& address : addresses) {
    bytes += 1 + packed_size(address);
    if (bytes > kIdAddressBytes) break;
    fitting.push_back(address);
  }
  return fitting;
}

Fd listen_for_meeting(std::uint16_t port, const Config& config) {
  const Clock::time_point deadline = Clock::now() + std::min(config.timeout, kPortPatience);
  for (;;) {
    if (Fd fd = listen_on_tcp(transport::usable_interfaces(), port).fd) return fd;
    if (Clock::now() > deadline) {
      fail(ErrorCode::kSystem, "TCP port ", port, ", where the ranks are to meet, is in use; ",
           "change MASTER_PORT, or ACCL_PORT_RANGE if that is set");
    }
    std::this_thread::sleep_for(kTurn);
    if (config.interrupt) config.interrupt();
  }
}

}  // namespace

Invitation Invitation::read(const UniqueId& id) {
  WireReader reader(id.bytes);
  if (reader.get<std::uint32_t>() != kIdMagic) {
    fail(ErrorCode::kInvalidArgument, "this is not a unique id that ACCL made");
  }
  Invitation invitation{.token = reader.get<Token>(),
                        .derived = reader.get<std::uint8_t>() != 0,
                        .port = reader.get<std::uint16_t>(),
                        .host = reader.get_text()};
  invitation.addresses.resize(reader.get_below(kIdAddressBytes));
  for (transport::Address& address : invitation.addresses) {
    const bool is_v4 = reader.get<std::uint8_t>() != 0;
    if (is_v4) address.bytes[10] = address.bytes[11] = 0xff;
    for (std::uint8_t& byte : std::span(address.bytes).last(packed_size(address))) {
      byte = reader.get<std::uint8_t>();
    }
  }
  return invitation;
}

Invitation Invitation::to_meet_at(const Card& card, std::uint64_t occasion, bool across_hosts) {
  const auto& [low, high] = card.secret.words;
  Invitation invitation{.token = {{hash_of(low, high, occasion), hash_of(high, low, occasion)}},
                        .derived = true};
  if (!across_hosts) return invitation;
  // Nobody can be asked for a free port, so it is one below those that the kernel hands out.
  constexpr std::uint64_t kLowestPort = 16384;
  const auto range = port_range_setting("ACCL_PORT_RANGE");
  invitation.port = range ? range->first : kLowestPort + (hash_of(occasion) % kLowestPort);
  invitation.addresses = those_that_fit(card.contact.addresses);
  return invitation;
}

UniqueId Invitation::write() const {
  WireWriter writer;
  writer.put(kIdMagic).put(token).put(static_cast<std::uint8_t>(derived)).put(port).put_text(host);
  writer.put(static_cast<std::uint32_t>(addresses.size()));
  for (const transport::Address& address : addresses) {
    writer.put(static_cast<std::uint8_t>(address.is_v4()))
        .append(bytes_of(address.bytes).last(packed_size(address)));
  }
  UniqueId id;
  require(writer.bytes().size() <= id.bytes.size(), "an invitation fits an id");
  std::ranges::copy(writer.bytes(), id.bytes.begin());
  return id;
}

// Names that others can see hold too few bits to give the token away.
std::uint64_t Invitation::group_id() const { return hash_of(token.words[0], token.words[1]); }
std::uint64_t Invitation::socket_name() const { return hash_of(group_id(), getuid()); }

bool RecordReader::read(transport::Socket& socket) {
  constexpr std::size_t kPrefix = sizeof(std::uint32_t);
  while (received_ < size_) {
    // Room is made as bytes come, so a false length costs nothing.
    if (received_ == bytes_.size()) bytes_.resize(std::min(size_, (2 * received_) + (4 * kKiB)));
    const std::size_t more = transport::receive_some(socket, std::span(bytes_).subspan(received_));
    if (more == 0) return false;
    received_ += more;
    if (received_ == kPrefix) size_ += WireReader(bytes_).get_below(limit_);
  }
  return true;
}

WireWriter make_record(const WireWriter& body) {
  WireWriter record;
  record.put(static_cast<std::uint32_t>(body.bytes().size())).append(body.bytes());
  return record;
}

std::vector<Card> meet(const Invitation& invitation, int rank, int size, const Card& card,
                       const Config& config) {
  try {
    // If the name is taken, there are two ranks 0, and the first will say so.
    if (Fd local = invitation.derived && rank == 0
                       ? listen_locally(invitation.socket_name(), transport::Framing::kStream)
                       : Fd()) {
      open_meeting(invitation.token, std::move(local),
                   invitation.port == 0 ? Fd() : listen_for_meeting(invitation.port, config));
    }
    return visit(invitation,
                 {.version = concat(ACCL_VERSION, " (protocol ", transport::kProtocolVersion, ")"),
                  .rank = static_cast<std::uint32_t>(rank),
                  .size = static_cast<std::uint32_t>(size),
                  .timeout_ms = static_cast<std::uint64_t>(config.timeout.count()),
                  .settings = shared_settings(),
                  .card = card},
                 config);
  } catch (const Error& error) {
    throw error.reworded(concat("start-up in group \"", config.name, "\": ", error.what()));
  }
}

}  // namespace runtime

UniqueId UniqueId::create() {
  check_settings();
  runtime::Invitation invitation{.token = Token::random()};
  Fd local = listen_locally(invitation.socket_name(), transport::Framing::kStream);
  require(static_cast<bool>(local), "a random socket name is free");
  const std::vector<transport::Interface> interfaces = transport::usable_interfaces();
  transport::TcpListener tcp;
  if (!interfaces.empty()) {
    // Taking another port of the range could push a rank onto the one that is kept for meetings.
    const auto range = port_range_setting("ACCL_PORT_RANGE");
    if (range) tcp = transport::listen_on_tcp(interfaces, range->first);
    if (!tcp.fd) tcp = transport::listen_on_tcp(interfaces, 0);
  }
  invitation.port = tcp.port;
  invitation.addresses =
      runtime::those_that_fit(std::views::transform(interfaces, &transport::Interface::address));
  runtime::open_meeting(invitation.token, std::move(local), std::move(tcp.fd));
  return invitation.write();
}

UniqueId UniqueId::derive(std::string_view job, std::string_view host, std::uint16_t port) {
  if (host.size() > runtime::kMostHostBytes) {
    fail(ErrorCode::kInvalidArgument, "the host name \"", host, "\" is longer than the limit of ",
         runtime::kMostHostBytes, " bytes; give its address instead");
  }
  if (!host.empty() && port == 0) fail(ErrorCode::kInvalidArgument, "a host needs a port, not 0");
  if (const auto range = port_range_setting("ACCL_PORT_RANGE")) port = range->first;
  return runtime::Invitation{.token = {{hash_text(job, 1), hash_text(job, 2)}},
                             .derived = true,
                             .port = host.empty() ? std::uint16_t{0} : port,
                             .host = std::string(host)}
      .write();
}

}  // namespace accl
