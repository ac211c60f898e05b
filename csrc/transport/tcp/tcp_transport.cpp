#include "transport/tcp/tcp_transport.h"

#include <sys/uio.h>

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/settings.h"
#include "transport/socket/openssl.h"

namespace accl::transport {
namespace {

// A link can do without data connections, so they leave the last descriptors to others.
bool has_room_for(const Hello& hello) {
  return !TcpPurpose::unpack(hello.purpose).is_for_data || !descriptors_are_scarce();
}

}  // namespace

TcpTransport::TcpTransport(Poller& poller, PeerId id, const Token& secret, Directory directory,
                           InterfaceFilter filter, Trust trust)
    : poller_(poller),
      id_(id),
      directory_(std::move(directory)),
      filter_(std::move(filter)),
      interfaces_(filter_.usable()),
      own_{.secret = secret},
      trust_(std::move(trust)),
      acceptor_(poller, {[this](const Claim& claim) { return key_for(claim); },
                         [](const Key&, Admission::Refusal, const std::string& text) {
                           log_warning_once(text);
                         }}) {}

std::optional<Key> TcpTransport::key_for(const Claim& claim) const {
  if (!claim.is_for(own_.secret) || !has_room_for(claim.hello)) return {};
  return Key{own_.secret, trust_};
}

// An earlier listener stays, since the peers of earlier groups have its port.
void TcpTransport::listen(Reach reach) {
  if (reach <= reach_) return;
  interfaces_ = filter_.usable();
  if (interfaces_.empty()) fail(ErrorCode::kSystem, "this host ", filter_.describe_lack());
  try {
    openssl::library();
  } catch (const Error& error) {
    throw error.reworded(concat("this host ", error.what()));
  }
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
  if (reach == Reach::kNetwork) {
    const Advertisement advertisement = advertise_setting();
    own_.advertised = Endpoint::advertised(listener.port);
    own_.rendezvous_port = advertisement.ports.empty() ? 0 : advertisement.ports.front();
    own_.takes_no_calls = advertisement.is_none;
  }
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
  if (trust_.always_encrypts()) text += ", with TLS 1.3";
  return names.empty() ? concat("nothing: this host ", filter_.describe_lack()) : text;
}

std::unique_ptr<TcpLink> TcpTransport::add_link(PeerId peer, const Token& token) {
  auto link = std::make_unique<TcpLink>(*this, peer);
  links_[peer] = {link.get(), token};
  return link;
}

std::unique_ptr<Link> TcpTransport::make_link(PeerId peer) {
  const std::optional<Contact> contact = directory_(peer);
  return contact ? add_link(peer, contact->secret) : nullptr;
}

Token TcpTransport::token_of(PeerId peer) const {
  const auto linked = links_.find(peer);
  return linked != links_.end() ? linked->second.token : Token();
}

void TcpTransport::on_connected(PeerId peer, const Socket& socket) {
  links_.at(peer).has_encrypted |= socket.is_encrypted();
  if (spares_.is_offered_to(peer)) probe_when_idle(socket, kNatProbeSeconds);
}

bool TcpTransport::progress(const Welcome& welcome) {
  bool moved = spares_.progress(acceptor_);
  if (has_links()) now_ = Clock::now();
  while (std::optional<Accepted> accepted = acceptor_.admit()) {
    const PeerId peer = accepted->hello.sender;
    if (accepted->hello.protocol != kProtocolVersion || peer == kAnyPeer) continue;
    moved = true;
    if (accepted->is_spare) {
      spares_.keep(std::move(*accepted));
      continue;
    }
    const TcpPurpose purpose = TcpPurpose::unpack(accepted->hello.purpose);
    if (!links_.contains(peer)) {
      welcome(peer, purpose.has_rdma, add_link(peer, accepted->callers_token));
    }
    if (const auto link = links_.find(peer); link != links_.end()) {
      on_connected(peer, *accepted->socket);
      link->second.link->adopt(std::move(accepted->socket), purpose);
    } else {
      // Its link was not wanted, and it would call again and again.
      Frame goodbye = frame_of(TcpWord::kGoodbye);
      const iovec part{&goodbye, sizeof goodbye};
      accepted->socket->send({&part, 1});
    }
  }
  if (moved) now_ = Clock::now();
  if (trouble_) throw *std::exchange(trouble_, {});
  return moved;
}

Credentials TcpTransport::hello(const Contact& to, TcpPurpose purpose) const {
  purpose.has_rdma = has_rdma_;
  return {.token = to.secret,
          .sender = id_,
          .purpose = purpose.pack(),
          .own_token = own_.secret,
          .trust = trust_};
}

bool TcpTransport::is_preferred(const Route& route) const {
  return std::ranges::any_of(interfaces_, [&](const Interface& interface) {
    return route.from && interface.address.same_host_as(*route.from) &&
           std::ranges::count(preferred_, interface.name) != 0;
  });
}

std::vector<Route> TcpTransport::own_network_routes(const Contact& to) const {
  if (interfaces_.empty()) return {};  // The settings allow no way out.
  std::vector<Route> routes = plan_routes(interfaces_, to.addresses);
  std::ranges::stable_partition(std::span(routes).first(count_parallel_routes(interfaces_, routes)),
                                [&](const Route& route) { return is_preferred(route); });
  return routes;
}

// Ranks behind one NAT may not get through its outer address, and have a shorter way.
std::vector<Route> TcpTransport::with_advertised(std::vector<Route> routes,
                                                 const Contact& to) const {
  if (!to.advertised || interfaces_.empty()) return routes;
  const auto& [address, port] = *to.advertised;
  const bool is_inside = own_.advertised && own_.advertised->address.same_host_as(address);
  routes.insert(is_inside ? routes.end() : routes.begin(), {.to = address, .port = port});
  return routes;
}

std::vector<Route> TcpTransport::with_spare(std::vector<Route> routes, const Contact& to) const {
  if (std::shared_ptr<Spare> spare = spares_.find(to)) {
    routes.insert(routes.begin(), {.spare = std::move(spare)});
  }
  return routes;
}

std::vector<Route> TcpTransport::direct_routes_to(const Contact& to) const {
  return with_advertised(own_network_routes(to), to);
}

std::vector<Route> TcpTransport::routes_to(const Contact& to) const {
  return with_spare(direct_routes_to(to), to);
}

std::vector<Route> TcpTransport::routes_for_stripe(const Contact& to, std::size_t stripe) const {
  std::vector<Route> routes = own_network_routes(to);
  std::size_t cards = count_parallel_routes(interfaces_, routes);
  const auto preferred = std::ranges::count_if(
      std::span(routes).first(cards), [&](const Route& route) { return is_preferred(route); });
  if (preferred != 0) cards = preferred;
  if (cards > 1) std::swap(routes.front(), routes[stripe % cards]);
  return with_spare(with_advertised(std::move(routes), to), to);
}

bool TcpTransport::reserve_connection() {
  if (reserved_ == kMostDataConnections) return false;
  ++reserved_;
  return true;
}

}  // namespace accl::transport
