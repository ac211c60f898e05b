#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/thread_pool.h"
#include "transport/tcp/spares.h"
#include "transport/tcp/tcp_link.h"

namespace accl::transport {

// How a rank sends its data over TCP. Zero leaves a choice to the link, or to the kernel.
struct TcpTuning {
  std::size_t connections = 0;   // To each peer. Any beyond this stay open, and rest.
  std::size_t buffer_bytes = 0;  // At both ends of each. A change replaces the connections.

  bool operator==(const TcpTuning&) const = default;
};

// Listens for ranks of other hosts, and makes the links to them. It must outlive its links.
class TcpTransport {
 public:
  // Takes a link that a peer has opened, and whether that peer has announced RDMA.
  using Welcome = std::function<void(PeerId, bool, std::unique_ptr<Link>)>;

  // Peers open as many again, and both must fit in a limit of 1,024 descriptors.
  static constexpr std::size_t kMostDataConnections = 192;

  // A peer that cannot call this rank learns of a broken path only when this rank has.
  static constexpr int kNatProbeSeconds = 3;

  // Only callers that prove `secret` and the job's own are admitted, and none before listen().
  TcpTransport(Poller& poller, PeerId id, const Token& secret, Directory directory,
               InterfaceFilter filter = InterfaceFilter(), Trust trust = Trust::from_settings());

  // As Network's.
  void listen(Reach reach);

  // This rank's own.
  const Contact& contact() const { return own_; }
  bool has_links() const { return !links_.empty(); }
  std::string describe() const;
  void prefer(std::vector<std::string> nics) { preferred_ = std::move(nics); }
  void tune(const TcpTuning& tuning) { tuning_ = tuning; }
  // Has each call say that this rank has RDMA, since a callee may not have the caller's contact.
  void announce_rdma() { has_rdma_ = true; }

  const Trust& trust() const { return trust_; }
  Spares& spares() { return spares_; }
  // These two are for a peer that has a link.
  Token token_of(PeerId peer) const;
  bool has_encrypted(PeerId peer) const { return links_.at(peer).has_encrypted; }

  // Null for a peer that is not in the directory.
  std::unique_ptr<Link> make_link(PeerId peer);
  bool progress(const Welcome& welcome);

  // For its links.
  ThreadPool& threads() { return threads_; }
  Compressor::Mode lossless() const { return lossless_; }
  Poller& poller() const { return poller_; }
  // As of the last progress(), which spares each link a look at the clock.
  Clock::time_point now() const { return now_; }
  std::optional<Contact> contact(PeerId peer) const { return directory_(peer); }
  const TcpTuning& tuning() const { return tuning_; }
  bool knows(PeerId peer) const { return links_.contains(peer) || directory_(peer); }
  Credentials hello(const Contact& to, TcpPurpose purpose) const;
  // For each connection that carries notes.
  void on_connected(PeerId peer, const Socket& socket);
  // Without the peer's spare.
  std::vector<Route> direct_routes_to(const Contact& to) const;
  std::vector<Route> routes_to(const Contact& to) const;
  // The same routes, but led in turn by each network card that shares a network with the peer:
  // the preferred ones, if there are any.
  std::vector<Route> routes_for_stripe(const Contact& to, std::size_t stripe) const;
  // Takes one from the budget of data connections that all peers share.
  bool reserve_connection();
  void release_connections(std::size_t count) { reserved_ -= count; }
  // For a lack of this process's own, which is no peer's fault. The next progress() throws it.
  void report(const Error& trouble) { trouble_ = trouble; }
  void forget(PeerId peer) { links_.erase(peer); }

 private:
  struct Linked {
    TcpLink* link = nullptr;
    Token token;
    bool has_encrypted = false;
  };

  std::unique_ptr<TcpLink> add_link(PeerId peer, const Token& token);
  std::optional<Key> key_for(const Claim& claim) const;
  std::vector<Route> own_network_routes(const Contact& to) const;
  std::vector<Route> with_advertised(std::vector<Route> routes, const Contact& to) const;
  std::vector<Route> with_spare(std::vector<Route> routes, const Contact& to) const;
  bool is_preferred(const Route& route) const;

  Poller& poller_;
  PeerId id_;
  Directory directory_;
  InterfaceFilter filter_;
  std::vector<Interface> interfaces_;
  Reach reach_ = Reach::kNone;
  std::optional<Error> trouble_;
  std::vector<std::string> preferred_;
  TcpTuning tuning_;
  Compressor::Mode lossless_ = Compressor::mode_from_settings();
  ThreadPool threads_;
  bool has_rdma_ = false;
  Contact own_;
  Trust trust_;
  Acceptor acceptor_;
  Spares spares_{*this};
  std::unordered_map<PeerId, Linked> links_;
  std::size_t reserved_ = 0;
  Clock::time_point now_;
};

}  // namespace accl::transport
