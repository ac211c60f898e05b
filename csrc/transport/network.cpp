#include "transport/network.h"

#include <utility>

namespace accl::transport {

Network::Network(Poller& poller, PeerId id, const Token& secret, Directory directory)
    : tcp_(poller, id, secret, std::move(directory)), contact_(tcp_.contact()) {
  contact_.no_rdma = "has no RDMA transport";
}

std::string Network::describe() const { return tcp_.describe(); }

void Network::prefer(std::vector<std::string> nics) { tcp_.prefer(std::move(nics)); }

std::unique_ptr<Link> Network::make_link(PeerId peer) { return tcp_.make_link(peer); }

bool Network::progress(const Adopter& adopt) { return tcp_.progress(adopt); }

}  // namespace accl::transport
