#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "handle.h"
#include "peer.h"
#include "transport/network/network.h"

namespace accl::plugin {

struct Listener {
  std::uint32_t number = 0;
  std::deque<std::unique_ptr<Receiver>> pending;
  std::optional<Error> error;  // Why a peer may have failed to connect.
  // Whether there is either of the above. Any thread may ask.
  std::atomic<bool> has_news = false;
  std::atomic<bool> is_awaited = false;  // From when NCCL asks for a caller until it gets one.
  Clock::duration waited{};
  std::shared_ptr<Worker> worker;
};

// A network endpoint with its listeners and peers. One thread at a time uses it.
class ConnectionManager {
 public:
  explicit ConnectionManager(transport::Poller& poller);

  // The handle lacks its `worker_index`.
  Handle listen(Listener& listener);
  void close(Listener& listener);
  void connect(Sender& sender, const Handle& handle);
  void close(Connection& connection);

  // Moves what it can, and returns whether anything moved.
  bool progress();
  // For one peer only, which is destroyed if it turns out to be lost.
  void progress(Peer& peer);
  // Looks for peers that have fallen silent.
  void tick(Clock::time_point now);

  // The size of the large messages that are under way.
  std::size_t bulk_bytes() const;
  // Whether all that was sent has reached the peers' hosts.
  bool delivered() const;

 private:
  Peer& add(transport::PeerId id, std::unique_ptr<transport::Link> link);
  Receiver* admit(std::uint64_t listener, std::uint64_t far_number);
  bool accept_links();
  // Drops the peer if `action` throws.
  template <typename Action>
  bool attempt(Peer& peer, const Action& action);

  transport::PeerId id_;
  std::string name_;
  Clock::duration timeout_;
  Clock::time_point last_tick_ = Clock::now();
  std::map<transport::PeerId, transport::Contact> contacts_;
  transport::Network network_;
  std::map<transport::PeerId, Peer> peers_;
  std::map<std::uint64_t, Listener*> listeners_;
  std::uint32_t last_listener_ = 0;
};

}  // namespace accl::plugin
