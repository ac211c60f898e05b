#include "runtime/bootstrap/rendezvous.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <ranges>
#include <thread>
#include <utility>

#include "accl/rendezvous.h"
#include "base/host.h"
#include "base/settings.h"
#include "runtime/bootstrap/held_secret.h"
#include "runtime/bootstrap/server.h"
#include "transport/socket/local_socket.h"
#include "transport/socket/trust.h"

namespace accl {
namespace runtime {
namespace {

using std::chrono::milliseconds;

constexpr std::uint32_t kIdMagic = 0x4c434341;
// What an id has left for addresses. An IPv4 one takes 5 bytes, and an IPv6 one 17.
constexpr std::size_t kIdAddressBytes = 95;
constexpr std::size_t kMostHostBytes = 96;
// The bits of an id's second field.
constexpr std::uint8_t kDerivedBit = 1;
constexpr std::uint8_t kReusableBit = 2;
constexpr std::uint8_t kGlooBit = 4;
constexpr std::uint8_t kNotRank0sBit = 8;
constexpr std::uint8_t kAdvertisedBit = 128;
constexpr auto kTurn = milliseconds(20);
// Another job that starts at the same time may be holding the rendezvous port.
constexpr auto kPortTimeout = milliseconds(10000);

// The first of `addresses`, as many as an id has room for.
std::vector<transport::Address> those_that_fit(const auto& addresses, const BootstrapId& id) {
  std::vector<transport::Address> fitting;
  std::size_t bytes = id.advertised ? sizeof id.port + packed_size(id.advertised->address) : 0;
  for (const transport::Address& address : addresses) {
    bytes += packed_size(address);
    if (bytes > kIdAddressBytes) break;
    fitting.push_back(address);
  }
  return fitting;
}

// The ranks were told to call the bootstrap id's host, so its address counts as one to use.
std::vector<transport::Address> server_addresses(const BootstrapId& bootstrap_id) {
  if (bootstrap_id.host.empty()) return bootstrap_id.addresses;
  const transport::InterfaceFilter filter;
  const std::vector<transport::Interface> allowed = filter.expected();
  if (!filter.is_set() && !bootstrap_id.reusable && !allowed.empty())
    return filter.to_bind(allowed);

  std::vector<transport::Address> addresses;
  if (!bootstrap_id.reusable) addresses = filter.to_bind(allowed);
  const auto is_loopback = std::mem_fn(&transport::Address::is_loopback);
  if (!addresses.empty() && std::ranges::all_of(addresses, is_loopback)) return addresses;

  const std::vector<transport::Interface> own = transport::working_interfaces();
  bool is_found = false;
  for (const transport::Address& address : transport::resolve(bootstrap_id.host)) {
    // A host's name often stands for 127.0.1.1 there, and for its real address elsewhere.
    const bool is_meant = bootstrap_id.host == "localhost" || bootstrap_id.host == address.text();
    const auto has_it = [&](const transport::Interface& one) {
      return one.address.same_host_as(address);
    };
    if (address.is_loopback() ? !is_meant : std::ranges::none_of(own, has_it)) continue;
    addresses.push_back(address);
    is_found = true;
  }
  // Or else, as behind NAT, there is no telling at which address the calls will arrive.
  return is_found ? addresses : std::vector{transport::wildcard_for(own)};
}

// Two machines that were restored from one snapshot agree in every name and number. So each rank
// opens a Unix socket, and then calls the others': of two that share a host, the later finds the
// earlier. Returns the socket, which must stay open until all have come.
Fd find_nearby(const BootstrapId& bootstrap_id, Entry& entry) {
  const auto name_of = [&](std::uint32_t rank) {
    return hash_of(bootstrap_id.group_id(), geteuid(), rank);
  };
  Fd own = listen_locally(name_of(entry.rank), transport::Framing::kPackets);
  for (std::uint32_t rank = 0; rank < entry.size; ++rank) {
    if (rank != entry.rank &&
        (connect_locally(name_of(rank), transport::Framing::kPackets) || errno == EAGAIN)) {
      entry.nearby.push_back(static_cast<int>(rank));
    }
  }
  entry.network = hash_of(entry.info.machine, network_namespace());
  return own;
}

Entry start_entry(int rank, int size, const PeerInfo& info, const Config& config) {
  // If all listed them, the entries of a large group would grow as its square.
  const bool lists_ranks = std::ssize(config.global_ranks) == size && (rank == 0 || size <= 64);
  return {.version = version_text(),
          .rank = static_cast<std::uint32_t>(rank),
          .size = static_cast<std::uint32_t>(std::clamp(size, 1, kMostRanks)),
          .timeout_ms = static_cast<std::uint64_t>(config.timeout.count()),
          .info = info,
          .global_ranks = lists_ranks ? config.global_ranks : std::vector<int>()};
}

void check_host(std::string_view host) {
  if (host.size() > kMostHostBytes) {
    fail(ErrorCode::kInvalidArgument, "the host name \"", host, "\" is longer than the limit of ",
         kMostHostBytes, " bytes; give its address instead");
  }
}

}  // namespace

std::string version_text() {
  return concat(ACCL_VERSION, " (protocol ", transport::kProtocolVersion, ")");
}

// If its name is taken, there are two ranks 0, and the first will say so.
void open_derived(const BootstrapId& bootstrap_id, const Config& config,
                  const transport::Trust& trust) {
  const std::vector<transport::Address> addresses =
      bootstrap_id.port == 0 ? std::vector<transport::Address>() : server_addresses(bootstrap_id);
  const Clock::time_point deadline = Clock::now() + std::min(config.timeout, kPortTimeout);
  while (!server::open_at(bootstrap_id, addresses, trust)) {
    if (Clock::now() > deadline) {
      fail(ErrorCode::kSystem, "TCP port ", bootstrap_id.port,
           ", where the ranks are to meet, is in use; change ",
           bootstrap_id.reusable ? "NCCL_COMM_ID"
                                 : "MASTER_PORT, or ACCL_PORT_RANGE if that is set");
    }
    std::this_thread::sleep_for(kTurn);
    if (config.interrupt) config.interrupt();
  }
}

BootstrapId BootstrapId::read(const UniqueId& id) {
  WireReader reader(id.bytes);
  if (reader.get<std::uint32_t>() != kIdMagic) {
    fail(ErrorCode::kInvalidArgument, "this is not a unique id that ACCL made");
  }
  const auto bits = reader.get<std::uint8_t>();
  BootstrapId bootstrap_id{.token = reader.get<Token>(),
                           .derived = (bits & kDerivedBit) != 0,
                           .reusable = (bits & kReusableBit) != 0,
                           .for_gloo = (bits & kGlooBit) != 0,
                           .is_rank_0s = (bits & kNotRank0sBit) == 0,
                           .port = reader.get<std::uint16_t>()};
  if (bootstrap_id.derived) {
    bootstrap_id.host = reader.get_text();
  } else {
    bootstrap_id.server = reader.get<std::uint64_t>();
  }
  bootstrap_id.addresses.resize(reader.get<std::uint8_t>());
  for (transport::Address& address : bootstrap_id.addresses)
    address = transport::get_packed(reader);
  if ((bits & kAdvertisedBit) != 0) {
    bootstrap_id.advertised = {.port = reader.get<std::uint16_t>()};
    if (bootstrap_id.host.empty()) bootstrap_id.advertised->address = transport::get_packed(reader);
  }
  return bootstrap_id;
}

BootstrapId BootstrapId::served_by(const PeerInfo& info, std::uint64_t occasion,
                                   bool across_hosts) {
  const auto& [low, high] = info.secret.words;
  BootstrapId bootstrap_id{.token = {{hash_of(low, high, occasion), hash_of(high, low, occasion)}},
                           .derived = true};
  if (!across_hosts) return bootstrap_id;
  // Nobody can be asked for a free port, so it is one below those that the kernel hands out.
  constexpr std::uint64_t kLowestPort = 16384;
  const auto range = port_range_setting("ACCL_PORT_RANGE");
  bootstrap_id.port = range ? range->first : kLowestPort + (hash_of(occasion) % kLowestPort);
  if (const transport::Contact& contact = info.contact; contact.advertised) {
    bootstrap_id.advertised = {contact.advertised->address, contact.rendezvous_port != 0
                                                                ? contact.rendezvous_port
                                                                : bootstrap_id.port};
  }
  bootstrap_id.addresses = those_that_fit(info.contact.addresses, bootstrap_id);
  return bootstrap_id;
}

UniqueId BootstrapId::write() const {
  WireWriter writer;
  const int bits = (derived ? kDerivedBit : 0) | (reusable ? kReusableBit : 0) |
                   (for_gloo ? kGlooBit : 0) | (is_rank_0s ? 0 : kNotRank0sBit) |
                   (advertised ? kAdvertisedBit : 0);
  writer.put(kIdMagic).put(static_cast<std::uint8_t>(bits)).put(token).put(port);
  if (derived) {
    writer.put_text(host);
  } else {
    writer.put(server);
  }
  writer.put(static_cast<std::uint8_t>(addresses.size()));
  for (const transport::Address& address : addresses) put_packed(writer, address);
  if (advertised) writer.put(advertised->port);
  if (advertised && host.empty()) put_packed(writer, advertised->address);
  UniqueId id;
  require(writer.bytes().size() <= id.bytes.size(), "a BootstrapId fits a UniqueId");
  std::ranges::copy(writer.bytes(), id.bytes.begin());
  return id;
}

// Names that others can see hold too few bits to give the token away.
std::uint64_t BootstrapId::group_id() const { return hash_of(token.words[0], token.words[1]); }
std::uint64_t BootstrapId::socket_name() const {
  return derived ? hash_of(group_id(), geteuid()) : server;
}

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

std::vector<PeerInfo> meet(const BootstrapId& bootstrap_id, int rank, int size,
                           const PeerInfo& info, const Config& config,
                           const transport::Trust& trust, const Prepare& prepare) {
  try {
    Entry entry = start_entry(rank, size, info, config);
    entry.ready_for = {bootstrap_id.reusable ? 0 : bootstrap_id.group_id(), info.contact.reach()};
    entry.settings = shared_settings();
    entry.secret_checksum = trust.checksum(bootstrap_id.token.words[0]);
    const Fd presence = find_nearby(bootstrap_id, entry);
    if (bootstrap_id.derived && rank == 0) open_derived(bootstrap_id, config, trust);
    return visit(bootstrap_id, std::move(entry), config, trust, prepare);
  } catch (const Error& error) {
    throw error.reworded(concat("start-up in group \"", config.name, "\": ", error.what()));
  }
}

transport::Trust trust_to_decline() {
  release_reserved_descriptors();  // Its file needs one.
  try {
    return trust_for_rendezvous();
  } catch (const Error&) {
    return {};
  }
}

void decline_under(const transport::Trust& trust, const UniqueId& id, int rank, int size,
                   const Error& error, const Config& config) {
  release_reserved_descriptors();
  try {
    const BootstrapId bootstrap_id = BootstrapId::read(id);
    // A size that no group can have does not say how many ranks to wait for.
    const auto wait = size > kMostRanks ? std::chrono::seconds(1) : kDeclineTime;
    const Config brief{.timeout = std::min(config.timeout, wait), .interrupt = config.interrupt};
    Entry entry = start_entry(
        rank, size, {.host_name = host_name(), .pid = static_cast<std::uint32_t>(getpid())}, brief);
    entry.failure = error;
    if (bootstrap_id.derived && rank == 0) open_derived(bootstrap_id, brief, trust);
    visit(bootstrap_id, std::move(entry), brief, trust, {});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the answer is always an error.
  }
}

}  // namespace runtime

void decline(const UniqueId& id, int rank, int size, const Error& error, const Config& config) {
  runtime::decline_under(runtime::trust_to_decline(), id, rank, size, error, config);
}

UniqueId as_another_ranks(const UniqueId& id) {
  runtime::BootstrapId bootstrap_id = runtime::BootstrapId::read(id);
  bootstrap_id.is_rank_0s = false;
  return bootstrap_id.write();
}

UniqueId create_local_id(bool for_gloo) {
  runtime::BootstrapId bootstrap_id{.token = Token::random(), .for_gloo = for_gloo};
  bootstrap_id.server = runtime::server::open(bootstrap_id.token);
  return bootstrap_id.write();
}

UniqueId open_to_network(const UniqueId& local) {
  runtime::BootstrapId bootstrap_id = runtime::BootstrapId::read(local);
  const transport::InterfaceFilter filter(bootstrap_id.for_gloo);
  // A link that is down now may be up by the time that the others call.
  const std::vector<transport::Interface> interfaces = filter.expected();
  if (interfaces.empty()) {
    if (!filter.is_set()) return local;
    fail(ErrorCode::kSystem, "this host ", filter.describe_lack());
  }
  const std::vector<transport::Address> bound = filter.to_bind(interfaces);
  bootstrap_id.port = runtime::server::add_port(bootstrap_id.token, bound);
  bootstrap_id.advertised = transport::Endpoint::advertised(bootstrap_id.port);
  bootstrap_id.addresses =
      filter.is_set()
          ? runtime::those_that_fit(bound, bootstrap_id)
          : runtime::those_that_fit(
                std::views::transform(interfaces, &transport::Interface::address), bootstrap_id);
  return bootstrap_id.write();
}

UniqueId id_at(std::string_view address) {
  const std::size_t colon = address.rfind(':');
  std::string_view host = address.substr(0, colon);
  const std::string_view digits = colon == std::string_view::npos ? "" : address.substr(colon + 1);
  const bool is_bracketed = host.starts_with('[') && host.ends_with(']');
  if (is_bracketed) host = host.substr(1, host.size() - 2);
  std::uint16_t port = 0;
  const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), port).ptr;
  if (host.empty() || port == 0 || end != digits.data() + digits.size() ||
      (!is_bracketed && host.find(':') != std::string_view::npos)) {
    fail(ErrorCode::kInvalidArgument, "\"", address, "\" is not HOST:PORT or [IPV6]:PORT");
  }
  runtime::check_host(host);
  return runtime::BootstrapId{.token = {{hash_text(address, 3), hash_text(address, 4)}},
                              .derived = true,
                              .reusable = true,
                              .port = port,
                              .host = std::string(host)}
      .write();
}

// Other settings are checked when the rank joins, so that its peers hear of a bad one.
UniqueId UniqueId::create() {
  const UniqueId local = create_local_id();
  try {
    return open_to_network(local);
  } catch (const Error&) {
    runtime::server::cancel(runtime::BootstrapId::read(local).token);
    throw;
  }
}

UniqueId UniqueId::derive(std::string_view job, std::string_view host, std::uint16_t port) {
  runtime::check_host(host);
  if (!host.empty() && port == 0) fail(ErrorCode::kInvalidArgument, "a host needs a port, not 0");
  const auto range = host.empty() ? std::nullopt : port_range_setting("ACCL_PORT_RANGE");
  // A NAT before rank 0 may forward the launcher's port to the range's.
  std::optional<transport::Endpoint> forwarded;
  if (range && port != range->first) forwarded = {.port = std::exchange(port, range->first)};
  return runtime::BootstrapId{.token = {{hash_text(job, 1), hash_text(job, 2)}},
                              .derived = true,
                              .port = host.empty() ? std::uint16_t{0} : port,
                              .host = std::string(host),
                              .advertised = forwarded}
      .write();
}

}  // namespace accl
