#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "transport/core/link.h"

namespace accl::transport {

struct Request;

// For a receive on Channel::kHostTransfer. No int that is widened to a tag has this value.
inline constexpr std::uint64_t kAnyTag = std::uint64_t{1} << 32;

class RequestListener {
 public:
  virtual ~RequestListener() = default;
  // The request is done or refused. It must not call the Messenger.
  virtual void on_end(Request& request) = 0;
  // A receive has matched, and may still change its data and label to suit the message. The same
  // rule holds.
  virtual void on_match(Request& /*request*/) {}
};

// One message, from the side of its sender or its receiver. The Messenger refers to it until it is
// done or its group is dropped.
struct Request {
  enum class State : std::uint8_t {
    kIdle,
    kPending,
    kDone,
    kRefused,  // A receive whose match has another size or label. Nothing has landed.
  };

  PeerId peer = kAnyPeer;
  std::uint64_t group = 0;
  Channel channel = Channel::kPlan;
  std::uint64_t tag = 0;
  Label label{};
  bool takes_any_label = false;  // For a receive, to which the label is then only news.
  // For a send that is one of many. It waits for a grant, and so may take any of a link's
  // connections.
  bool in_bulk = false;
  std::span<std::byte> data;
  RequestListener* listener = nullptr;  // Spares the owner of many requests a look at each.

  State state = State::kIdle;
  bool granted = false;  // A send whose link has been shown `data`. Until then, that may move.
  // What the sender passed, once a receive has matched. `peer` is then the sender.
  std::size_t sent_bytes = 0;
  Label sent_label{};
  std::size_t landed_bytes = 0;  // Of a granted receive, so far.
  // For either side of a granted message, rises while it or one ahead of it on its link is landing.
  std::size_t pulses = 0;
};

// What a group hears apart from its messages.
class GroupListener {
 public:
  virtual ~GroupListener() = default;
  virtual void on_control(PeerId peer, std::span<const std::byte> note) = 0;
  // `peer` sends no more in this group. `loss` says what happened, or is empty if it left in good
  // order. The peer need not be a member.
  virtual void on_departure(PeerId peer, const std::string& loss) = 0;
};

// Matches messages by group, channel, tag and peer, in posting order, over any links.
//
// A small message goes eagerly while its channel has credit, and is done at once, because it has
// been copied. Any other is offered, moves when its receiver grants it, and is done when it is
// acknowledged. So what a receiver must hold is bounded, and no message blocks another.
class Messenger {
 public:
  // `self` gets a link that loops back.
  explicit Messenger(PeerId self);
  Messenger(const Messenger&) = delete;
  Messenger& operator=(const Messenger&) = delete;
  ~Messenger();

  void add(PeerId peer, std::unique_ptr<Link> link);
  bool knows(PeerId peer) const { return peers_.contains(peer); }
  // Makes links to peers that have none when they are first used. It may return null.
  std::function<std::unique_ptr<Link>(PeerId)> make_link;

  // Frames of a group that is not open are answered with kClosed, so open it before any can come.
  void open(std::uint64_t group, GroupListener& listener);
  bool is_open(std::uint64_t group) const { return groups_.contains(group); }
  // Whether the peer has sent anything in this group, and so would say if it closed it.
  bool has_heard(std::uint64_t group, PeerId peer) const;
  // Forgets the group's requests and unmatched messages. Their buffers are not touched again.
  void drop(std::uint64_t group);
  // Drops the group, and tells those of `members` that are connected.
  void close(std::uint64_t group, std::span<const PeerId> members);

  // Requests with a peer that has departed stay pending.
  void send(Request& request);
  void receive(Request& request);
  // On Channel::kHostTransfer. It is done, with what the sender passed, once there is a message
  // that a receive would take. The message stays.
  void probe(Request& request);
  // The same, but returns false rather than wait.
  bool try_probe(Request& request);
  // Whether a receive or a probe has yet to match, and so can be taken back.
  bool is_posted(const Request& request) const;
  void take_back(Request& request);
  void send_control(PeerId peer, std::uint64_t group, std::span<const std::byte> note);

  bool progress();
  // Tells senders that their long messages are still landing. Among many links, it also rests those
  // that have been idle for a few ticks: only tick() looks at them until they are next used. So one
  // status query or gather does not slow all of a rank's later calls.
  void tick();
  Attention attention() const;
  // The peer has stopped reading, so flushed() and delivered() overlook it until it is next heard
  // from or sent a message.
  void abandon(PeerId peer);
  // As the links' methods of these names.
  bool flushed(PeerId peer) const;
  bool flushed() const;
  bool delivered() const;
  std::string obstacle(PeerId peer) const;
  bool reaches_gpu(PeerId peer) const;
  // Outlasts the peer's link, for as long as any group is open.
  Traffic traffic(PeerId peer) const;
  // Abandons every peer for which delivered() is false.
  void abandon_undelivered();
  std::size_t open_groups() const { return groups_.size(); }

 private:
  class Peer;
  // The group, the channel, the tag and the peer. Equal keys keep the order in which they came.
  using Key = std::tuple<std::uint64_t, Channel, std::uint64_t, PeerId>;
  struct OpenGroup {
    GroupListener* listener = nullptr;
    std::set<PeerId> heard;
  };
  struct Posted {
    std::uint64_t order = 0;
    Request* request = nullptr;
  };
  struct Arrival {
    std::uint64_t order = 0;
    PeerId peer = 0;
    // Null once that link is lost. Its credit and its offers mean nothing on a later one.
    Peer* link = nullptr;
    Frame frame;
    std::vector<std::byte> payload;
  };

  using PostedMap = std::multimap<Key, Posted>;
  using Arrivals = std::multimap<Key, Arrival>;

  static PostedMap::iterator oldest_taker(PostedMap& posted, const Key& message);
  Arrivals::iterator oldest_arrival(const Request& request);
  void await(PostedMap& posted, Request& request);
  void expect(PeerId id);
  Peer* find(PeerId id) const;
  Peer* reach(PeerId id);
  void wake(Peer& peer);
  bool advance(Peer& peer);
  void arrive(Peer& peer, const Frame& frame, std::span<const std::byte> payload);
  void match(Request& request, PeerId from, Peer* peer, const Frame& frame,
             std::span<const std::byte> payload);
  void lose(PeerId id, const std::string& loss);

  std::map<PeerId, std::unique_ptr<Peer>> peers_;
  std::map<PeerId, Peer*> awake_;
  std::unordered_map<std::uint64_t, OpenGroup> groups_;
  PostedMap posted_;
  PostedMap probes_;
  Arrivals unmatched_;
  // Those on Channel::kHostTransfer, by group and order, for receives that take any tag.
  std::map<std::pair<std::uint64_t, std::uint64_t>, Arrivals::iterator> in_order_;
  std::uint64_t last_order_ = 0;
  std::map<PeerId, Traffic> past_traffic_;
  std::uint64_t last_message_ = 0;
};

}  // namespace accl::transport
