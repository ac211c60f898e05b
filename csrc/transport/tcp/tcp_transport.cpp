#include "transport/tcp/tcp_transport.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace accl::transport {
namespace {

// A link can do without data connections, so they leave the last descriptors to others.
bool has_room_for(const Hello& hello) {
  return !TcpPurpose::unpack(hello.purpose).is_for_data || !descriptors_are_scarce();
}

}  // namespace

TcpTransport::TcpTransport(Poller& poller, PeerId id, const Token& secret, Directory directory,
                           InterfaceFilter filter)
    : poller_(poller),
      id_(id),
      directory_(std::move(directory)),
      filter_(std::move(filter)),
      interfaces_(filter_.usable()),
      own_{.secret = secret},
      acceptor_(poller, [secret](const Hello& hello) {
        return hello.token == secret && has_room_for(hello);
      }) {}

// An earlier listener stays, since the peers of earlier groups have its port.
void TcpTransport::listen(Reach reach) {
  if (reach <= reach_) return;
  interfaces_ = filter_.usable();
  if (interfaces_.empty()) fail(ErrorCode::kSystem, "this host ", filter_.describe_lack());
  std::span<const Interface> offered = interfaces_;
  const auto loopback =
      std::ranges::find_if(offered, [](const Interface& one) { return one.address.is_loopback(); });
  if (reach == Reach::kLoopback && !filter_.is_set() && loopback != offered.end()) {
    offered = {&*loopback, 1};
  } else {
    reach = Reach::kNetwork;
  }
  const std::vector<Address> bound = filter_.to_bind(offered);
  TcpListener listener = listen_on_tcp(bound, 0);
  for (Fd& fd : listener.fds) acceptor_.guard(std::move(fd));
  reach_ = reach;
  own_.port = listener.port;
  own_.addresses.clear();
  if (filter_.is_set()) offered = offered.first(bound.size());
  for (const Interface& interface : offered) own_.addresses.push_back(interface.address);
}

std::string TcpTransport::describe() const {
  std::vector<std::string_view> names;
  std::string text;
  for (const Interface& interface : interfaces_) {
    if (std::ranges::count(names, interface.name) != 0) continue;
    text += concat(names.empty() ? "TCP on " : ", ", interface.name);
    names.push_back(interface.name);
  }
  return names.empty() ? concat("nothing: this host ", filter_.describe_lack()) : text;
}

std::unique_ptr<TcpLink> TcpTransport::add_link(PeerId peer) {
  auto link = std::make_unique<TcpLink>(*this, peer);
  links_[peer] = link.get();
  return link;
}

std::unique_ptr<Link> TcpTransport::make_link(PeerId peer) {
  return directory_(peer) ? add_link(peer) : nullptr;
}

bool TcpTransport::progress(const Welcome& welcome) {
  bool moved = false;
  if (has_links()) now_ = Clock::now();
  while (std::optional<Acceptor::Accepted> accepted = acceptor_.admit()) {
    const PeerId peer = accepted->hello.sender;
    if (accepted->hello.protocol != kProtocolVersion || peer == kAnyPeer) continue;
    const TcpPurpose purpose = TcpPurpose::unpack(accepted->hello.purpose);
    if (!links_.contains(peer)) welcome(peer, purpose.has_rdma, add_link(peer));
    if (const auto link = links_.find(peer); link != links_.end()) {
      link->second->adopt(std::move(accepted->socket), purpose);
    } else {
      // Its link was not wanted, and it would call again and again.
      const Frame goodbye = frame_of(TcpWord::kGoodbye);
      send(accepted->socket->fd(), &goodbye, sizeof goodbye, MSG_NOSIGNAL);
    }
    moved = true;
  }
  if (moved) now_ = Clock::now();
  if (trouble_) throw *std::exchange(trouble_, {});
  return moved;
}

Hello TcpTransport::hello(const Contact& to, TcpPurpose purpose) const {
  purpose.has_rdma = has_rdma_;
  return {.token = to.secret, .sender = id_, .purpose = purpose.pack()};
}

bool TcpTransport::is_preferred(const Route& route) const {
  return std::ranges::any_of(interfaces_, [&](const Interface& interface) {
    return route.from && interface.address.same_host_as(*route.from) &&
           std::ranges::count(preferred_, interface.name) != 0;
  });
}

std::vector<Route> TcpTransport::routes_to(const Contact& to) const {
  if (interfaces_.empty()) return {};  // The settings allow no way out.
  std::vector<Route> routes = plan_routes(interfaces_, to.addresses);
  std::ranges::stable_partition(std::span(routes).first(count_parallel_routes(interfaces_, routes)),
                                [&](const Route& route) { return is_preferred(route); });
  return routes;
}

std::vector<Route> TcpTransport::routes_for_stripe(const Contact& to, std::size_t stripe) const {
  std::vector<Route> routes = routes_to(to);
  std::size_t cards = count_parallel_routes(interfaces_, routes);
  const auto preferred = std::ranges::count_if(
      std::span(routes).first(cards), [&](const Route& route) { return is_preferred(route); });
  if (preferred != 0) cards = preferred;
  if (cards > 1) std::swap(routes.front(), routes[stripe % cards]);
  return routes;
}

bool TcpTransport::reserve_connection() {
  if (reserved_ == kMostDataConnections) return false;
  ++reserved_;
  return true;
}

}  // namespace accl::transport
