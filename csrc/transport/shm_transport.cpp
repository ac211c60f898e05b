#include "transport/shm_transport.h"

#include <algorithm>
#include <bit>
#include <cerrno>

#include "base/error.h"
#include "base/wire.h"
#include "transport/local_socket.h"

namespace accl::transport {
namespace {

constexpr std::size_t kRingBudget = 4 * kMiB;  // For all of a rank's outgoing rings.
constexpr auto kPatience = std::chrono::seconds(10);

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
  if (peer < id_ || std::ranges::count(handshakes_, peer, &Handshake::callee) != 0) return nullptr;

  Fd socket = connect_locally(peer, Framing::kPackets);
  if (!socket && errno == EAGAIN) return nullptr;
  if (!socket) fail(ErrorCode::kPeerLost, "has died");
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
  Greeting greeting;
  std::optional<Packet> packet;
  if (std::exchange(handshake.socket->readable, false)) {
    packet = receive_packet(handshake.socket->fd(), writable_bytes_of(greeting));
  }
  if (!packet) return !calling && Clock::now() - handshake.started > kPatience;

  const bool sound = packet->size == sizeof greeting && greeting.protocol == kProtocolVersion &&
                     packet->fds.size() == (calling ? 2 : 3) &&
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

Fd ShmTransport::take(std::uint64_t group) {
  auto gift = gifts_.extract(group);
  return gift ? std::move(gift.mapped()) : Fd();
}

void ShmTransport::read_gifts(Neighbour& neighbour) {
  std::uint64_t group = 0;
  while (auto packet = receive_packet(neighbour.socket->fd(), writable_bytes_of(group))) {
    if (packet->size == 0) {
      neighbour.gone = true;
      neighbour.socket.reset();
      return;
    }
    if (packet->size == sizeof group && packet->fds.size() == 1 && messenger_.is_open(group)) {
      gifts_[group] = std::move(packet->fds[0]);
    }
  }
}

bool ShmTransport::progress() {
  bool moved = false;
  if (std::exchange(listener_.readable, false)) {
    while (Fd caller = accept_next(listener_.fd())) {
      handshakes_.push_back({std::make_unique<Socket>(poller_, std::move(caller)), Clock::now()});
      handshakes_.back().socket->readable = true;
    }
  }
  for (auto handshake = handshakes_.begin(); handshake != handshakes_.end();) {
    const bool over = advance(*handshake);
    moved |= over;
    handshake = over ? handshakes_.erase(handshake) : std::next(handshake);
  }
  for (auto entry = neighbours_.begin(); entry != neighbours_.end();) {
    Neighbour& neighbour = *entry->second;
    if (std::exchange(neighbour.socket->readable, false)) {
      read_gifts(neighbour);
      moved = true;
    }
    if (neighbour.gone) parted_.insert(*entry);
    entry = neighbour.gone ? neighbours_.erase(entry) : std::next(entry);
  }
  return moved;
}

}  // namespace accl::transport
