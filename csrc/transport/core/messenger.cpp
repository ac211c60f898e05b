#include "transport/core/messenger.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "base/copy.h"
#include "base/error.h"
#include "base/wire.h"
#include "transport/core/self_link.h"

namespace accl::transport {
namespace {

constexpr std::size_t kCreditBytes = 256 * kKiB;  // For each peer and channel.

constexpr std::size_t kMostLinksAlwaysAwake = 64;
constexpr int kIdleTicksToRest = 4;

// The oldest entry with this key, or the end.
template <typename Map>
Map::iterator oldest_at(Map& entries, const typename Map::key_type& key) {
  const auto found = entries.lower_bound(key);
  return found != entries.end() && found->first == key ? found : entries.end();
}

template <typename Map>
auto entries_of_group(Map& entries, std::uint64_t group) {
  constexpr std::uint64_t kLast = std::numeric_limits<std::uint64_t>::max();
  return std::ranges::subrange(
      entries.lower_bound({group, Channel{}, 0, kAnyPeer}),
      entries.upper_bound({group, Channel{kChannelCount - 1}, kLast, kLast}));
}

auto key_of(const Request& request) {
  return std::tuple(request.group, request.channel, request.tag, request.peer);
}

template <typename Map>
auto entry_of(Map& posted, const Request& request) {
  const auto [first, last] = posted.equal_range(key_of(request));
  const auto found = std::find_if(
      first, last, [&](const auto& entry) { return entry.second.request == &request; });
  return found == last ? posted.end() : found;
}

void note_sender(Request& request, PeerId from, const Frame& frame, std::size_t payload_bytes) {
  request.peer = from;
  request.sent_bytes = frame.kind == FrameKind::kEager ? payload_bytes : frame.amount;
  request.sent_label = frame.label;
}

std::size_t credit_for(std::size_t payload) { return payload + sizeof(Frame); }

void end_request(Request& request, Request::State state) {
  request.state = state;
  if (request.listener != nullptr) request.listener->on_end(request);
}

[[noreturn]] void fail_protocol(const char* what) { fail(ErrorCode::kPeerLost, "sent ", what); }

}  // namespace

// The state of the protocol with one peer.
class Messenger::Peer final : public LinkListener {
 public:
  Peer(Messenger& owner, PeerId id, std::unique_ptr<Link> link, const Traffic& past)
      : owner_(owner), id_(id), link_(std::move(link)), traffic_(past) {}

  PeerId id() const { return id_; }
  Link& link() const { return *link_; }
  bool is_busy() const {
    return !offered_.empty() || !granted_.empty() || link_->attention() != Attention::kNone;
  }
  Traffic traffic() const {
    Traffic now = traffic_;
    link_->count(now);
    return now;
  }

  void send(Request& request) {
    abandoned = false;
    Frame frame{.channel = request.channel,
                .group = request.group,
                .tag = request.tag,
                .label = request.label};
    std::size_t& spent = credit_spent_[static_cast<std::size_t>(request.channel)];
    const std::size_t cost = credit_for(request.data.size());
    if (!request.in_bulk && request.data.size() <= kMostNoteBytes && spent + cost <= kCreditBytes) {
      spent += cost;
      traffic_.sent_bytes += request.data.size();
      link_->post(frame, request.data);
      end_request(request, Request::State::kDone);
      return;
    }
    frame.kind = FrameKind::kOffer;
    frame.message = ++owner_.last_message_;
    frame.amount = request.data.size();
    offered_.emplace(frame.message, &request);
    link_->post(frame, {});
  }

  void grant(Request& request, std::uint64_t message) {
    if (granted_.empty()) awaited_since_ = Clock::now();
    granted_.emplace(message, Landing{&request, request.data.size()});
    if (request.data.empty()) {
      landed(message, 0);
    } else {
      link_->post({.kind = FrameKind::kGrant, .message = message, .amount = request.data.size()},
                  {});
    }
  }

  // An eager message has been used or dropped.
  void repay(const Frame& frame) {
    std::size_t& owed = credit_owed_[static_cast<std::size_t>(frame.channel)];
    owed += credit_for(frame.length);
    if (owed < kCreditBytes / 4) return;
    link_->post({.kind = FrameKind::kCredit, .channel = frame.channel, .amount = owed}, {});
    credit_used_[static_cast<std::size_t>(frame.channel)] -= std::exchange(owed, 0);
  }

  void pulse() {
    if (!std::exchange(has_landed_, false) || granted_.empty()) return;
    // Named, since a link that pulls tells a sender of its grant only when its turn has come.
    std::vector<std::uint64_t> messages;
    for (const auto& [message, landing] : granted_) {
      ++landing.request->pulses;
      messages.push_back(message);
    }
    for (auto rest = std::as_bytes(std::span(messages)); !rest.empty();) {
      const auto note = rest.first(std::min(rest.size(), kMostNoteBytes));
      link_->post({.kind = FrameKind::kPulse}, note);
      rest = rest.subspan(note.size());
    }
  }

  void drop(std::uint64_t group) {
    std::erase_if(granted_, [&](const auto& entry) {
      if (entry.second.request->group == group) link_->revoke(entry.first);
      return entry.second.request->group == group;
    });
    std::erase_if(offered_, [&](const auto& entry) {
      if (entry.second->group == group) link_->withdraw(entry.first);
      return entry.second->group == group;
    });
  }

  void on_note(const Frame& frame, std::span<const std::byte> payload) override {
    const auto channel = static_cast<std::size_t>(frame.channel);
    if (channel >= kChannelCount) fail_protocol("a frame on an unknown channel");
    switch (frame.kind) {
      case FrameKind::kGrant:
        if (const auto offer = offered_.find(frame.message); offer != offered_.end()) {
          offer->second->granted = true;
          link_->write(frame.message, offer->second->data);
        }
        return;
      case FrameKind::kAck:
        if (const auto offer = offered_.extract(frame.message)) {
          link_->retire(frame.message);
          traffic_.sent_bytes += offer.mapped()->data.size();
          end_request(*offer.mapped(), Request::State::kDone);
        }
        return;
      case FrameKind::kPulse:
        on_pulse(payload);
        return;
      case FrameKind::kCredit:
        if (frame.amount > credit_spent_[channel]) fail_protocol("credit that it did not owe");
        credit_spent_[channel] -= frame.amount;
        return;
      case FrameKind::kEager:
        credit_used_[channel] += credit_for(payload.size());
        if (credit_used_[channel] > kCreditBytes) fail_protocol("more than it had credit for");
        traffic_.received_bytes += payload.size();
        [[fallthrough]];
      case FrameKind::kOffer:
      case FrameKind::kControl:
      case FrameKind::kClosed:
        owner_.arrive(*this, frame, payload);
        return;
      case FrameKind::kData:
      case FrameKind::kLink:
        break;
    }
    fail_protocol("a frame of an unknown kind");
  }

  std::byte* landing(std::uint64_t message, std::uint64_t offset, std::size_t bytes) override {
    const auto found = granted_.find(message);
    if (found == granted_.end()) return nullptr;
    const std::span<std::byte> data = found->second.request->data;
    if (bytes > found->second.missing || offset > data.size() - bytes) {
      fail_protocol("data past the end of a message");
    }
    return data.data() + offset;
  }

  void landed(std::uint64_t message, std::size_t bytes) override {
    Landing& landing = granted_.at(message);
    landing.missing -= bytes;
    has_landed_ = true;
    traffic_.received_bytes += bytes;
    landing.request->landed_bytes += bytes;
    if (landing.missing != 0) return;
    link_->await_writers(message);
    const Clock::time_point now = Clock::now();
    traffic_.granted_bytes += landing.request->data.size();
    traffic_.granted_nanoseconds +=
        std::chrono::nanoseconds(now - std::exchange(awaited_since_, now)).count();
    end_request(*landing.request, Request::State::kDone);
    granted_.erase(message);
    link_->post({.kind = FrameKind::kAck, .message = message}, {});
  }

  bool abandoned = false;
  int idle_ticks = kIdleTicksToRest;  // At that count it rests.

 private:
  struct Landing {
    Request* request;
    std::size_t missing;
  };

  void on_pulse(std::span<const std::byte> messages) {
    WireReader reader(messages);
    for (std::size_t left = messages.size() / sizeof(std::uint64_t); left > 0; --left) {
      const auto offer = offered_.find(reader.get<std::uint64_t>());
      if (offer != offered_.end()) ++offer->second->pulses;
    }
  }

  Messenger& owner_;
  PeerId id_;
  std::unique_ptr<Link> link_;
  Traffic traffic_;
  std::array<std::size_t, kChannelCount> credit_spent_{};
  std::array<std::size_t, kChannelCount> credit_used_{};  // By the peer.
  std::array<std::size_t, kChannelCount> credit_owed_{};
  std::unordered_map<std::uint64_t, Request*> offered_;
  std::unordered_map<std::uint64_t, Landing> granted_;
  Clock::time_point awaited_since_;  // While a message is granted.
  bool has_landed_ = false;          // Since the last pulse.
};

Messenger::Messenger(PeerId self) { add(self, make_self_link()); }

Messenger::~Messenger() = default;

void Messenger::add(PeerId peer, std::unique_ptr<Link> link) {
  auto made = std::make_unique<Peer>(*this, peer, std::move(link), traffic(peer));
  wake(*peers_.emplace(peer, std::move(made)).first->second);
}

void Messenger::wake(Peer& peer) {
  if (std::exchange(peer.idle_ticks, 0) == kIdleTicksToRest) awake_.emplace(peer.id(), &peer);
}

Messenger::Peer* Messenger::find(PeerId id) const {
  const auto found = peers_.find(id);
  return found == peers_.end() ? nullptr : found->second.get();
}

Messenger::Peer* Messenger::reach(PeerId id) {
  Peer* known = find(id);
  if (known != nullptr) wake(*known);
  if (known != nullptr || !make_link) return known;
  if (std::unique_ptr<Link> link = make_link(id)) add(id, std::move(link));
  return find(id);
}

void Messenger::open(std::uint64_t group, GroupListener& listener) {
  if (!groups_.emplace(group, OpenGroup{.listener = &listener}).second) {
    fail(ErrorCode::kInvalidArgument, "this thread already has a rank in the group with this id");
  }
}

void Messenger::drop(std::uint64_t group) {
  for (const auto& [id, peer] : peers_) peer->drop(group);
  for (PostedMap* requests : {&posted_, &probes_}) {
    const auto posted = entries_of_group(*requests, group);
    requests->erase(posted.begin(), posted.end());
  }
  const auto unmatched = entries_of_group(unmatched_, group);
  for (const auto& [key, arrival] : unmatched) {
    in_order_.erase({group, arrival.order});
    if (arrival.link != nullptr && arrival.frame.kind == FrameKind::kEager) {
      arrival.link->repay(arrival.frame);
    }
  }
  unmatched_.erase(unmatched.begin(), unmatched.end());
}

bool Messenger::has_heard(std::uint64_t group, PeerId peer) const {
  const auto open = groups_.find(group);
  return open != groups_.end() && open->second.heard.contains(peer);
}

void Messenger::close(std::uint64_t group, std::span<const PeerId> members) {
  drop(group);
  groups_.erase(group);
  if (groups_.empty()) past_traffic_.clear();
  for (const PeerId id : members) {
    if (Peer* peer = find(id)) {
      wake(*peer);
      peer->link().post({.kind = FrameKind::kClosed, .group = group}, {});
    }
  }
}

void Messenger::send(Request& request) {
  request.state = Request::State::kPending;
  if (Peer* peer = reach(request.peer)) peer->send(request);
}

void Messenger::send_control(PeerId peer, std::uint64_t group, std::span<const std::byte> note) {
  require(note.size() <= kMostNoteBytes, "a control note is small");
  if (const Peer* reached = reach(peer)) {
    reached->link().post({.kind = FrameKind::kControl, .group = group}, note);
  }
}

Messenger::Arrivals::iterator Messenger::oldest_arrival(const Request& request) {
  if (request.channel == Channel::kHostTransfer && request.tag == kAnyTag) {
    for (auto entry = in_order_.lower_bound({request.group, 0});
         entry != in_order_.end() && entry->first.first == request.group; ++entry) {
      if (request.peer == kAnyPeer || request.peer == entry->second->second.peer) {
        return entry->second;
      }
    }
    return unmatched_.end();
  }
  const Key key = key_of(request);
  auto found = oldest_at(unmatched_, key);
  if (request.peer == kAnyPeer) {
    const auto last = unmatched_.upper_bound(
        {request.group, request.channel, request.tag, std::numeric_limits<PeerId>::max()});
    for (auto other = unmatched_.lower_bound(key); other != last; ++other) {
      if (found == unmatched_.end() || other->second.order < found->second.order) found = other;
    }
  }
  return found;
}

Messenger::PostedMap::iterator Messenger::oldest_taker(PostedMap& posted, const Key& message) {
  auto found = oldest_at(posted, message);
  const auto consider = [&](std::uint64_t tag, PeerId peer) {
    const auto other = oldest_at(posted, {std::get<0>(message), std::get<1>(message), tag, peer});
    if (other != posted.end() &&
        (found == posted.end() || other->second.order < found->second.order)) {
      found = other;
    }
  };
  consider(std::get<2>(message), kAnyPeer);
  if (std::get<1>(message) == Channel::kHostTransfer) {
    consider(kAnyTag, std::get<3>(message));
    consider(kAnyTag, kAnyPeer);
  }
  return found;
}

void Messenger::expect(PeerId id) {
  if (id != kAnyPeer) {
    if (const Peer* peer = reach(id)) peer->link().expect();
  } else if (awake_.size() != peers_.size()) {
    for (const auto& entry : peers_) wake(*entry.second);
  }
}

void Messenger::await(PostedMap& posted, Request& request) {
  request.state = Request::State::kPending;
  posted.emplace(key_of(request), Posted{++last_order_, &request});
  expect(request.peer);
}

void Messenger::receive(Request& request) {
  const auto found = oldest_arrival(request);
  if (found == unmatched_.end()) {
    await(posted_, request);
    return;
  }
  request.state = Request::State::kPending;
  const Arrival arrival = std::move(found->second);
  unmatched_.erase(found);
  in_order_.erase({request.group, arrival.order});
  match(request, arrival.peer, arrival.link, arrival.frame, arrival.payload);
}

bool Messenger::try_probe(Request& request) {
  const auto found = oldest_arrival(request);
  if (found == unmatched_.end()) {
    expect(request.peer);
    return false;
  }
  const Arrival& arrival = found->second;
  note_sender(request, arrival.peer, arrival.frame, arrival.payload.size());
  end_request(request, Request::State::kDone);
  return true;
}

void Messenger::probe(Request& request) {
  if (!try_probe(request)) await(probes_, request);
}

bool Messenger::is_posted(const Request& request) const {
  return entry_of(posted_, request) != posted_.end() || entry_of(probes_, request) != probes_.end();
}

void Messenger::take_back(Request& request) {
  for (PostedMap* posted : {&posted_, &probes_}) {
    if (const auto found = entry_of(*posted, request); found != posted->end()) posted->erase(found);
  }
  request.state = Request::State::kIdle;
}

void Messenger::arrive(Peer& peer, const Frame& frame, std::span<const std::byte> payload) {
  peer.abandoned = false;
  const auto group = groups_.find(frame.group);
  if (group == groups_.end()) {
    if (frame.kind == FrameKind::kEager) peer.repay(frame);
    if (frame.kind != FrameKind::kClosed) {
      peer.link().post({.kind = FrameKind::kClosed, .group = frame.group}, {});
    }
    return;
  }
  if (frame.kind == FrameKind::kClosed) {
    group->second.listener->on_departure(peer.id(), {});
    return;
  }
  group->second.heard.insert(peer.id());
  if (frame.kind == FrameKind::kControl) {
    group->second.listener->on_control(peer.id(), payload);
    return;
  }
  const Key key{frame.group, frame.channel, frame.tag, peer.id()};
  const auto found = oldest_taker(posted_, key);
  if (found == posted_.end()) {
    const auto kept = unmatched_.emplace(
        key, Arrival{++last_order_, peer.id(), &peer, frame, {payload.begin(), payload.end()}});
    if (frame.channel != Channel::kHostTransfer) return;
    in_order_.emplace(std::pair(frame.group, last_order_), kept);
    for (auto probe = oldest_taker(probes_, key); probe != probes_.end();
         probe = oldest_taker(probes_, key)) {
      Request& request = *probe->second.request;
      probes_.erase(probe);
      note_sender(request, peer.id(), frame, payload.size());
      end_request(request, Request::State::kDone);
    }
    return;
  }
  Request& request = *found->second.request;
  posted_.erase(found);
  match(request, peer.id(), &peer, frame, payload);
}

void Messenger::match(Request& request, PeerId from, Peer* peer, const Frame& frame,
                      std::span<const std::byte> payload) {
  const bool eager = frame.kind == FrameKind::kEager;
  if (peer != nullptr) wake(*peer);
  if (eager && peer != nullptr) peer->repay(frame);
  note_sender(request, from, frame, payload.size());
  if (request.listener != nullptr) request.listener->on_match(request);
  if (request.sent_bytes != request.data.size() ||
      (frame.label != request.label && !request.takes_any_label)) {
    end_request(request, Request::State::kRefused);
  } else if (eager) {
    copy_bytes(request.data.data(), payload.data(), payload.size());
    end_request(request, Request::State::kDone);
  } else if (peer != nullptr) {
    peer->grant(request, frame.message);
  }
}

void Messenger::lose(PeerId id, const std::string& loss) {
  past_traffic_[id] = traffic(id);
  past_traffic_[id].connections = 0;
  for (auto& [key, arrival] : unmatched_) {
    if (arrival.peer == id) arrival.link = nullptr;
  }
  awake_.erase(id);
  peers_.erase(id);
  for (const auto& [group, open] : groups_) open.listener->on_departure(id, loss);
}

bool Messenger::advance(Peer& peer) {
  try {
    if (!peer.link().progress(peer)) return false;
    wake(peer);
  } catch (const Error& error) {
    lose(peer.id(), error.what());
  }
  return true;
}

bool Messenger::progress() {
  bool moved = false;
  for (auto entry = awake_.begin(); entry != awake_.end();) moved |= advance(*(entry++)->second);
  return moved;
}

void Messenger::tick() {
  for (const auto& [id, peer] : awake_) peer->pulse();
  if (peers_.size() <= kMostLinksAlwaysAwake && awake_.size() == peers_.size()) return;
  bool needs_all = false;
  for (const PostedMap* requests : {&posted_, &probes_}) {
    for (const auto& [key, posted] : *requests) {
      needs_all |= posted.request->peer == kAnyPeer;
      if (Peer* peer = find(posted.request->peer)) wake(*peer);
    }
  }
  for (auto entry = peers_.begin(); entry != peers_.end();) {
    Peer& peer = *(entry++)->second;
    if (needs_all || peer.is_busy()) {
      wake(peer);
    } else if (peer.idle_ticks == kIdleTicksToRest) {
      advance(peer);
    } else if (++peer.idle_ticks == kIdleTicksToRest) {
      awake_.erase(peer.id());
    }
  }
}

Attention Messenger::attention() const {
  Attention most = Attention::kNone;
  for (const auto& [id, peer] : awake_) most = std::max(most, peer->link().attention());
  return most;
}

void Messenger::abandon(PeerId peer) {
  if (Peer* found = find(peer)) found->abandoned = true;
}

void Messenger::abandon_undelivered() {
  for (const auto& [id, peer] : peers_) peer->abandoned |= !peer->link().delivered();
}

bool Messenger::flushed(PeerId peer) const {
  const Peer* found = find(peer);
  return found == nullptr || found->abandoned || found->link().flushed();
}

bool Messenger::flushed() const {
  return std::ranges::all_of(peers_, [&](const auto& entry) { return flushed(entry.first); });
}

// Asking a link may have it ask its peer, so all are asked at once.
bool Messenger::delivered() const {
  bool all = true;
  for (const auto& [id, peer] : peers_) all &= peer->abandoned || peer->link().delivered();
  return all;
}

bool Messenger::reaches_gpu(PeerId peer) const {
  const Peer* found = find(peer);
  return found != nullptr && found->link().reaches_gpu();
}

Traffic Messenger::traffic(PeerId peer) const {
  if (const Peer* found = find(peer)) return found->traffic();
  const auto past = past_traffic_.find(peer);
  return past == past_traffic_.end() ? Traffic{} : past->second;
}

std::string Messenger::obstacle(PeerId peer) const {
  const Peer* found = find(peer);
  return found == nullptr ? "" : found->link().obstacle();
}

}  // namespace accl::transport
