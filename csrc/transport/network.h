#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/contact.h"
#include "transport/tcp_transport.h"

namespace accl::transport {

// A rank's way to other hosts: it owns the network transports, and picks one for each peer.
// One thread at a time uses it, its poller and its links. It must outlive its links.
class Network {
 public:
  // Only callers that know `secret` are admitted. With no usable interface it does not listen, and
  // its contact has no address.
  Network(Poller& poller, PeerId id, const Token& secret, Directory directory);

  // This rank's own.
  const Contact& contact() const { return contact_; }
  // What it would use with a peer like itself, as "TCP on eth0, eth1".
  std::string describe() const;
  bool has_links() const { return tcp_.has_links(); }

  // Names the interfaces and RDMA devices nearest to this rank's GPU. Connections made from now on
  // use them rather than the others, where they work.
  void prefer(std::vector<std::string> nics);

  // Null for a peer that is not in the directory. A peer has at most one link at a time.
  std::unique_ptr<Link> make_link(PeerId peer);
  // Admits callers. One that has no link gets one, whether or not it is in the directory, and that
  // goes to `adopt`.
  bool progress(const Adopter& adopt);

 private:
  TcpTransport tcp_;
  Contact contact_;
};

}  // namespace accl::transport
