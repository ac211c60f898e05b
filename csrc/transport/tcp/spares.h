#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "transport/socket/acceptor.h"
#include "transport/socket/contact.h"
#include "transport/socket/dialer.h"

namespace accl::transport {

class TcpTransport;

// Lets a rank be called though no connection can be opened to it, as behind NAT. It keeps one idle
// connection open to each peer, which takes that in place of dialing, and then it opens the next.
// So links need not know who opened a connection, and a spare that closes tells of a death.
class Spares {
 public:
  explicit Spares(TcpTransport& transport) : transport_(transport) {}

  // Keeps a spare open to this peer from now on, for as long as it answers or is known.
  void offer(PeerId peer, const Contact& contact);
  // Counts on the peer's spares, until it turns out that it can be dialed.
  void expect(PeerId peer, const Contact& contact);
  // Takes one that has come.
  void keep(Accepted accepted);

  // Null for a peer that is simply dialed.
  std::shared_ptr<Spare> find(const Contact& contact) const;
  bool is_offered_to(PeerId peer) const { return offers_.contains(peer); }

  // Calls that arrive on this rank's own spares go to `acceptor`.
  bool progress(Acceptor& acceptor);

 private:
  struct Offer {
    Contact contact;
    std::optional<Dialer> dialer;
    std::unique_ptr<Socket> socket;
    Clock::time_point dialed_at;
    Clock::duration pause{};
    bool has_got_through = false;
  };
  struct Stock {
    PeerId peer = 0;
    std::shared_ptr<Spare> spare = std::make_shared<Spare>();
  };

  // Returns whether the peer is worth calling again.
  bool dial(PeerId peer, Offer& offer, Clock::time_point now);

  TcpTransport& transport_;
  std::map<PeerId, Offer> offers_;
  std::map<decltype(Token::words), Stock> stocks_;  // By the peer's token.
  Clock::time_point next_sweep_;
};

}  // namespace accl::transport
