#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "transport/rdma/transport.h"
#include "transport/socket/contact.h"
#include "transport/tcp/tcp_transport.h"

namespace accl::transport {

// A rank's way to other hosts: it owns the network transports, and picks one for each peer.
// One thread at a time uses it, its poller and its links. It must outlive its links.
class Network {
 public:
  // Only callers that prove `secret` and the job's own are admitted, and none before listen().
  // Gloo's filter rules out RDMA, and so does encryption.
  Network(Poller& poller, PeerId id, const Token& secret, Directory directory,
          const InterfaceFilter& filter = InterfaceFilter(), Trust trust = Trust::from_settings());

  // Whether two filters would make networks that differ.
  static bool differ(const InterfaceFilter& one, const InterfaceFilter& other);

  // Listens for callers from that far, unless it does already, which changes its contact.
  // Interfaces that the user has named serve for any reach. Throws kSystem if it has no interface,
  // or no port.
  void listen(Reach reach);

  // This rank's own.
  const Contact& contact() const { return contact_; }
  // Any thread may ask.
  const Trust& trust() const { return tcp_.trust(); }
  Spares& spares() { return tcp_.spares(); }
  // What it would use with a peer like itself, as "TCP on eth0, eth1" or "RDMA on rxe0:1 (...)".
  std::string describe() const;
  bool has_links() const { return tcp_.has_links(); }
  // Whether ACCL_TRANSPORT forbids TCP. A link to a peer is then lost unless both ends have RDMA.
  bool requires_rdma() const { return requires_rdma_; }

  // Names the interfaces and RDMA devices nearest to this rank's GPU. Connections made from now on
  // use them rather than the others, where they work.
  void prefer(std::vector<std::string> nics);
  // For every TCP link, present and future. Messages may be under way, and peers need not agree.
  void tune(const TcpTuning& tuning) { tcp_.tune(tuning); }
  // They serve the sockets, and whoever uses the network may give them other work.
  ThreadPool& threads() { return tcp_.threads(); }
  const TcpTuning& tuning() const { return tcp_.tuning(); }
  // Lets RDMA move messages that lie in this memory without a copy. It is registered when first
  // used, and peers can then write to it, so it must be the library's own.
  // Memory that `is_pinned` already does not count towards the most that a rank registers.
  void expose(std::span<std::byte> memory, bool is_pinned = false);
  // Before exposed memory is freed, and once no message uses it.
  void conceal(std::span<std::byte> memory);
  // The same for one span of a GPU's memory, with each preferred device that moves test data to and
  // from it. Returns whether any does, and warns if one does not. Unlike the other methods it
  // is for a thread that may call CUDA. See Link::reaches_gpu for which messages may lie there.
  bool expose_gpu(const GpuMemory& memory, const Runner& run);

  // Null for a peer that is not in the directory. A peer has at most one link at a time.
  std::unique_ptr<Link> make_link(PeerId peer);
  // Admits callers. One that has no link gets one, whether or not it is in the directory, and that
  // goes to `adopt`.
  bool progress(const Adopter& adopt);

 private:
  std::unique_ptr<Link> choose(PeerId peer, const std::string& its_lack, std::unique_ptr<Link> tcp);

  bool requires_rdma_;
  bool expects_rdma_ = false;  // The host has a device, and the settings allow its use.
  TcpTransport tcp_;
  std::unique_ptr<Rdma> rdma_;
  Contact contact_;
};

}  // namespace accl::transport
