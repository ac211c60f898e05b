#include "transport/tcp_transport.h"

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace accl::transport {
namespace {

// Peers open as many again, and both must fit in a limit of 1,024 descriptors.
constexpr std::size_t kMostDataConnections = 192;

}  // namespace

TcpTransport::TcpTransport(Poller& poller, PeerId id, const Token& secret, Directory directory)
    : poller_(poller),
      id_(id),
      directory_(std::move(directory)),
      interfaces_(usable_interfaces()),
      own_{.secret = secret},
      doorman_(poller, secret) {
  if (interfaces_.empty()) return;
  TcpListener listener = listen_on_tcp(interfaces_, 0);
  own_.port = listener.port;
  doorman_.guard(std::move(listener.fd));
  for (const Interface& interface : interfaces_) own_.addresses.push_back(interface.address);
}

std::unique_ptr<TcpLink> TcpTransport::add_link(PeerId peer) {
  auto link = std::make_unique<TcpLink>(*this, peer);
  links_[peer] = link.get();
  return link;
}

std::unique_ptr<Link> TcpTransport::make_link(PeerId peer) {
  return directory_(peer) ? add_link(peer) : nullptr;
}

void TcpTransport::forget(PeerId peer, std::size_t reserved) {
  links_.erase(peer);
  reserved_ -= reserved;
}

bool TcpTransport::progress(Messenger& messenger) {
  bool moved = false;
  while (std::optional<Doorman::Guest> guest = doorman_.admit()) {
    const PeerId peer = guest->hello.sender;
    if (guest->hello.protocol != kProtocolVersion || peer == kAnyPeer) continue;
    if (!messenger.knows(peer)) messenger.add(peer, add_link(peer));
    if (const auto link = links_.find(peer); link != links_.end())
      link->second->adopt(std::move(*guest));
    moved = true;
  }
  return moved;
}

Hello TcpTransport::hello(const Contact& to, TcpLink::Purpose purpose) const {
  return {.token = to.secret, .sender = id_, .purpose = purpose};
}

std::vector<Route> TcpTransport::routes_to(const Contact& to) const {
  return plan_routes(interfaces_, to.addresses);
}

std::vector<Route> TcpTransport::routes_for_stripe(const Contact& to, std::size_t stripe) const {
  std::vector<Route> routes = routes_to(to);
  const std::size_t cards = count_parallel_routes(interfaces_, routes);
  if (cards > 1) std::swap(routes.front(), routes[stripe % cards]);
  return routes;
}

bool TcpTransport::reserve_connection() {
  if (reserved_ == kMostDataConnections) return false;
  ++reserved_;
  return true;
}

}  // namespace accl::transport
