#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/token.h"
#include "transport/core/messenger.h"
#include "transport/shm/shm_link.h"

namespace accl::transport {

// Connects this rank to the others on its host. Of each pair, the one with the lower id calls the
// other, and they swap their arenas and wakers. The connection then serves every group of theirs.
class ShmTransport {
 public:
  // Only callers that know `secret` are admitted.
  ShmTransport(Poller& poller, Messenger& messenger, std::uint64_t id, const Token& secret);
  ShmTransport(const ShmTransport&) = delete;
  ShmTransport& operator=(const ShmTransport&) = delete;
  ~ShmTransport();

  const Arena& arena() const { return arena_; }

  // The connection to `peer`, or null while it is being made: ask again after progress(). `crowd`
  // is the number of ranks on the host, which share a budget for rings. Throws kPeerLost if the
  // peer cannot be reached.
  std::shared_ptr<Neighbour> connect(std::uint64_t peer, const Token& secret, std::size_t crowd);

  // A neighbour that has gone since forget_parted(), or null. A quick one may join a group, close
  // it and go before this rank has asked for the connection.
  std::shared_ptr<Neighbour> parted(std::uint64_t peer) const;
  void forget_parted() {
    parted_.clear();
    next_probes_.clear();
  }

  // Passes a group's shared memory to a neighbour. Returns false if that must be tried again.
  static bool give(const Neighbour& neighbour, std::uint64_t group, const Fd& memory);
  // The memory that a neighbour gave for `group`, if it has come. The descriptor is empty if this
  // process had no room for it.
  std::optional<Fd> take(std::uint64_t group);

  // Tells `peer` that `group` has failed to form, unless there is a link for such news. It takes
  // one descriptor for a moment, so it serves when the failure is that links cannot be made.
  void report_failure(std::uint64_t peer, const Token& secret, std::uint64_t group,
                      const Error& error);
  // What peers have reported since the last call, each with its group.
  std::vector<std::pair<std::uint64_t, Error>> take_failures() {
    return std::exchange(failures_, {});
  }

  // Throws kSystem, once it has done all else, if a connection could not be made.
  bool progress();

 private:
  struct Greeting;
  struct Handshake {
    std::unique_ptr<Socket> socket;
    Clock::time_point started;
    // These are set on the calling side only.
    std::uint64_t callee = 0;
    Fd rings;
    std::size_t ring_bytes = 0;
  };

  // Returns whether the handshake is over, whatever its outcome.
  bool advance(Handshake& handshake);
  bool greet(const Handshake& handshake, const Token& secret);
  void accept_callers();
  void read_failure(std::span<const std::byte> report);
  void read_segments(Neighbour& neighbour);

  Poller& poller_;
  Messenger& messenger_;
  std::uint64_t id_;
  Token secret_;
  Fd arena_memory_;
  Arena arena_;
  Socket listener_;
  std::list<Handshake> handshakes_;
  std::map<std::uint64_t, std::shared_ptr<Neighbour>> neighbours_;
  std::map<std::uint64_t, std::shared_ptr<Neighbour>> parted_;
  std::map<std::uint64_t, Fd> segments_;
  std::map<std::uint64_t, Clock::time_point> next_probes_;  // Of peers whose call is awaited.
  std::vector<std::pair<std::uint64_t, Error>> failures_;
  std::optional<Error> trouble_;
};

}  // namespace accl::transport
