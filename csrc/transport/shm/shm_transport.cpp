#include "transport/shm/shm_transport.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <limits>

#include "base/error.h"
#include "base/wire.h"
#include "transport/socket/local_socket.h"

namespace accl::transport {
namespace {

constexpr std::size_t kRingBudget = 4 * kMiB;  // For all of a rank's outgoing rings.
constexpr auto kTimeout = std::chrono::seconds(10);
constexpr auto kProbeEvery = std::chrono::milliseconds(250);
constexpr std::size_t kMostReportBytes = kKiB;

Fd open_listener(std::uint64_t id) {
  Fd listener = listen_locally(id, Framing::kPackets);
  require(static_cast<bool>(listener), "a random socket name is free");
  return listener;
}

}  // namespace

// Comes with the sender's arena and waker, and from the caller with the rings.
struct ShmTransport::Greeting {
  Token secret;  // The callee's.
  std::uint64_t id = 0;
  std::uint32_t protocol = kProtocolVersion;
  std::uint32_t ring_bytes = 0;
};

ShmTransport::ShmTransport(Poller& poller, Messenger& messenger, std::uint64_t id,
                           const Token& secret)
    : poller_(poller),
      messenger_(messenger),
      id_(id),
      secret_(secret),
      arena_memory_(create_shared_memory("accl-arena", Arena::kBytes)),
      arena_(arena_memory_),
      listener_(poller, open_listener(id)) {}

// A group may hold its neighbours for longer than the poller lives, which their sockets must not.
ShmTransport::~ShmTransport() {
  for (const auto& [id, neighbour] : neighbours_) {
    neighbour->gone = true;
    neighbour->socket.reset();
  }
}

bool ShmTransport::greet(const Handshake& handshake, const Token& secret) {
  const Greeting greeting{
      .secret = secret, .id = id_, .ring_bytes = static_cast<std::uint32_t>(handshake.ring_bytes)};
  std::vector<int> fds{arena_memory_.get(), poller_.waker().get()};
  if (handshake.callee != 0) fds.push_back(handshake.rings.get());
  return send_packet(handshake.socket->fd(), bytes_of(greeting), fds);
}

std::shared_ptr<Neighbour> ShmTransport::connect(std::uint64_t peer, const Token& secret,
                                                 std::size_t crowd) {
  if (const auto found = neighbours_.find(peer); found != neighbours_.end()) return found->second;
  if (std::ranges::count(handshakes_, peer, &Handshake::callee) != 0) return nullptr;
  const bool awaits_call = peer < id_;
  if (awaits_call) {
    // Nothing else would show that it died before it called.
    const Clock::time_point now = Clock::now();
    Clock::time_point& due = next_probes_.try_emplace(peer, now + kProbeEvery).first->second;
    if (now < due) return nullptr;
    due = now + kProbeEvery;
  }

  Fd socket = connect_locally(peer, Framing::kPackets);
  if (!socket && errno != EAGAIN) {
    // It may have said why before it went.
    listener_.readable = true;
    progress();
    if (failures_.empty()) fail(ErrorCode::kPeerLost, "has died");
  }
  if (!socket || awaits_call) return nullptr;
  const std::size_t ring_bytes = std::clamp(std::bit_floor(kRingBudget / crowd),
                                            ShmLink::kLeastRingBytes, ShmLink::kMostRingBytes);
  Handshake handshake{std::make_unique<Socket>(poller_, std::move(socket)), Clock::now(), peer,
                      create_shared_memory("accl-rings", ShmLink::memory_bytes(ring_bytes)),
                      ring_bytes};
  if (greet(handshake, secret)) handshakes_.push_back(std::move(handshake));
  return nullptr;
}

std::shared_ptr<Neighbour> ShmTransport::parted(std::uint64_t peer) const {
  const auto found = parted_.find(peer);
  return found == parted_.end() ? nullptr : found->second;
}

bool ShmTransport::advance(Handshake& handshake) {
  const bool calling = handshake.callee != 0;
  // NOLINTNEXTLINE(*-member-init): filled by the kernel.
  std::array<std::byte, 2 * kMostReportBytes> bytes;
  std::optional<Packet> packet;
  if (std::exchange(handshake.socket->readable, false)) {
    packet = receive_packet(handshake.socket->fd(), bytes);
  }
  if (!packet) return !calling && Clock::now() - handshake.started > kTimeout;

  if (packet->size < sizeof(Greeting)) return true;
  const auto greeting = WireReader(bytes).get<Greeting>();
  if (greeting.protocol != kProtocolVersion) return true;
  if (packet->lost_fds && (calling || greeting.secret == secret_)) {
    fail_errno("receive a neighbour's shared memory", EMFILE);
  }
  if (packet->size > sizeof greeting) {
    if (greeting.secret == secret_)
      read_failure(std::span(bytes).first(packet->size).subspan(sizeof greeting));
    return true;
  }
  const bool sound = packet->fds.size() == (calling ? 2 : 3) &&
                     (calling ? greeting.id == handshake.callee : greeting.secret == secret_) &&
                     std::has_single_bit(greeting.ring_bytes) &&
                     greeting.ring_bytes >= ShmLink::kLeastRingBytes;
  if (!sound || neighbours_.contains(greeting.id)) return true;
  if (!calling) {
    handshake.rings = std::move(packet->fds[2]);
    handshake.ring_bytes = greeting.ring_bytes;
    if (!greet(handshake, secret_)) return true;
  }
  auto neighbour = std::make_shared<Neighbour>(packet->fds[0], std::move(packet->fds[1]));
  neighbour->socket = std::move(handshake.socket);
  neighbour->socket->readable = true;
  messenger_.add(greeting.id, std::make_unique<ShmLink>(handshake.rings, handshake.ring_bytes,
                                                        calling, arena_, neighbour));
  neighbours_.emplace(greeting.id, std::move(neighbour));
  return true;
}

bool ShmTransport::give(const Neighbour& neighbour, std::uint64_t group, const Fd& memory) {
  return neighbour.gone ||
         send_packet(neighbour.socket->fd(), bytes_of(group), std::array{memory.get()});
}

std::optional<Fd> ShmTransport::take(std::uint64_t group) {
  auto segment = segments_.extract(group);
  return segment ? std::optional(std::move(segment.mapped())) : std::nullopt;
}

void ShmTransport::report_failure(std::uint64_t peer, const Token& secret, std::uint64_t group,
                                  const Error& error) {
  if (neighbours_.contains(peer)) return;
  const Fd socket = connect_locally(peer, Framing::kPackets);
  if (!socket) return;
  const std::span<const int> blamed =
      error.ranks().first(std::min<std::size_t>(error.ranks().size(), 64));
  WireWriter report;
  report.put(Greeting{.secret = secret, .id = id_}).put(group);
  report.put_error(
      {error.code(), shortened(error.what(), kMostReportBytes), {blamed.begin(), blamed.end()}});
  send_packet(socket.get(), report.bytes(), {});
}

void ShmTransport::read_failure(std::span<const std::byte> report) {
  WireReader reader(report);
  const auto group = reader.get<std::uint64_t>();
  failures_.emplace_back(group, reader.get_error(std::numeric_limits<std::uint16_t>::max()));
}

void ShmTransport::read_segments(Neighbour& neighbour) {
  std::uint64_t group = 0;
  while (auto packet = receive_packet(neighbour.socket->fd(), writable_bytes_of(group))) {
    if (packet->size == 0) {
      neighbour.gone = true;
      neighbour.socket.reset();
      return;
    }
    if (packet->size == sizeof group && messenger_.is_open(group)) {
      if (packet->lost_fds) segments_[group] = {};
      if (packet->fds.size() == 1) segments_[group] = std::move(packet->fds[0]);
    }
  }
}

void ShmTransport::accept_callers() {
  try {
    while (Fd caller = accept_next(listener_.fd())) {
      handshakes_.push_back({std::make_unique<Socket>(poller_, std::move(caller)), Clock::now()});
      handshakes_.back().socket->readable = true;
    }
    listener_.readable = false;
  } catch (const Error& error) {
    trouble_ = error;
  }
}

bool ShmTransport::progress() {
  bool moved = false;
  if (listener_.readable) accept_callers();
  for (auto handshake = handshakes_.begin(); handshake != handshakes_.end();) {
    bool over = true;
    try {
      over = advance(*handshake);
    } catch (const Error& error) {
      trouble_ = error;
    }
    moved |= over;
    handshake = over ? handshakes_.erase(handshake) : std::next(handshake);
  }
  for (auto entry = neighbours_.begin(); entry != neighbours_.end();) {
    Neighbour& neighbour = *entry->second;
    if (std::exchange(neighbour.socket->readable, false)) {
      read_segments(neighbour);
      moved = true;
    }
    if (neighbour.gone) parted_.insert(*entry);
    entry = neighbour.gone ? neighbours_.erase(entry) : std::next(entry);
  }
  if (trouble_) throw *std::exchange(trouble_, {});
  return moved;
}

}  // namespace accl::transport
