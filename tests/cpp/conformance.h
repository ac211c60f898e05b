#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>

#include "floats.h"
#include "transport/core/messenger.h"
#include "transport/network/network.h"
#include "transport/shm/shm_transport.h"

// Ranks with real transports and nothing above their Messengers, which one thread turns by hand.
namespace accl::test {

using transport::PeerId;
using transport::Request;

inline constexpr std::uint64_t kGroup = 1;
inline constexpr std::uint64_t kOtherGroup = 2;
inline constexpr std::byte kBlank{0x55};

// Bytes that depend on the seed and on their place, so that a piece in the wrong place shows.
inline void fill(std::span<std::byte> bytes, std::uint64_t seed) {
  std::uint64_t word = hash_of(seed);
  std::size_t done = 0;
  for (; done + sizeof word <= bytes.size(); done += sizeof word, word += 0x0305070b0d111317) {
    std::memcpy(&bytes[done], &word, sizeof word);
  }
  for (; done < bytes.size(); ++done) bytes[done] = static_cast<std::byte>(word >>= 8);
}

inline bool same(std::span<const std::byte> one, std::span<const std::byte> other) {
  return one.size() == other.size() &&
         (one.empty() || std::memcmp(one.data(), other.data(), one.size()) == 0);
}

inline bool is_blank(std::span<const std::byte> bytes) {
  return bytes.empty() ||
         (bytes[0] == kBlank && same(bytes.first(bytes.size() - 1), bytes.subspan(1)));
}

// The staging memory that a transport may register, or a user's.
enum class Place : std::uint8_t { kHeap, kArena };

class Node : public transport::GroupListener {
 public:
  Node(PeerId own, const transport::Directory& directory)
      : id(own),
        network(poller, own, secret, directory),
        messenger(own),
        shm(poller, messenger, own, secret) {
    network.expose(shm.arena().pool());
    messenger.make_link = [this](PeerId peer) { return network.make_link(peer); };
    messenger.open(kGroup, *this);
    messenger.open(kOtherGroup, *this);
  }

  void on_control(PeerId, std::span<const std::byte> note) override {
    notes.emplace_back(note.begin(), note.end());
  }
  void on_departure(PeerId peer, const std::string& loss) override {
    departures.emplace(peer, loss);
  }

  bool turn() {
    poller.poll({});
    bool moved = shm.progress();
    moved |= network.progress([this](PeerId peer, std::unique_ptr<transport::Link> link) {
      messenger.add(peer, std::move(link));
    });
    return messenger.progress() || moved;
  }

  // Blank and unaligned, with a blank byte on each side.
  std::span<std::byte> allocate(std::size_t bytes, Place place) {
    std::span<std::byte> room;
    if (place == Place::kHeap) {
      room = heap_.emplace_back(bytes + 2);
    } else {
      REQUIRE(arena_used_ + bytes + 2 <= shm.arena().pool().size());
      room = shm.arena().pool().subspan(std::exchange(arena_used_, arena_used_ + bytes + 2),
                                        bytes + 2);
    }
    std::memset(room.data(), static_cast<int>(kBlank), room.size());
    return room.subspan(1, bytes);
  }

  const PeerId id;
  const Token secret = Token::random();
  transport::Poller poller;
  transport::Network network;
  transport::Messenger messenger;
  transport::ShmTransport shm;
  std::vector<std::vector<std::byte>> notes;
  std::map<PeerId, std::string> departures;
  bool frozen = false;

 private:
  std::list<std::vector<std::byte>> heap_;
  std::size_t arena_used_ = 0;
};

struct Shape {
  std::size_t bytes = 0;
  Place from = Place::kHeap;
  Place to = Place::kHeap;
  std::uint64_t tag = 0;
  std::uint64_t group = kGroup;
  transport::Channel channel = transport::Channel::kPlan;
};

// One message, from both sides.
struct Message {
  bool done() const {
    return sent.state == Request::State::kDone && received.state == Request::State::kDone;
  }
  bool intact() const {
    const std::span<const std::byte> data = received.data;
    return same(sent.data, data) && *(data.data() - 1) == kBlank &&
           *(data.data() + data.size()) == kBlank;
  }

  Request sent;
  Request received;
};

class Cluster {
 public:
  // It reads the settings now. Earlier nodes have lower ids.
  Node& add() {
    Node& node = nodes_.emplace_back(++last_id_, [this](PeerId peer) {
      const auto found = contacts_.find(peer);
      return found == contacts_.end() ? std::nullopt : std::optional(found->second);
    });
    node.network.listen(transport::Reach::kNetwork);
    contacts_[node.id] = node.network.contact();
    return node;
  }
  // What the other nodes will be told of it.
  transport::Contact& contact(const Node& node) { return contacts_.at(node.id); }
  void unlist(const Node& node) { contacts_.erase(node.id); }
  void remove(const Node& node) {
    nodes_.remove_if([&](const Node& one) { return &one == &node; });
  }
  void share_memory(Node& one, Node& other) {
    turn_until([&] {
      const bool called = one.shm.connect(other.id, other.secret, 2) != nullptr;
      return other.shm.connect(one.id, one.secret, 2) != nullptr && called;
    });
  }

  // Neither side is posted.
  Message& prepare(Node& from, Node& to, const Shape& shape) {
    Message& message = messages_.emplace_back();
    message.sent = {to.id, shape.group, shape.channel, shape.tag};
    message.received = {from.id, shape.group, shape.channel, shape.tag};
    message.sent.data = from.allocate(shape.bytes, shape.from);
    message.received.data = to.allocate(shape.bytes, shape.to);
    if (has_floats) {
      fill_with_floats(message.sent.data, 2 + (messages_.size() % 2 * 2), messages_.size());
    } else {
      fill(message.sent.data, messages_.size());
    }
    return message;
  }
  Message& start(Node& from, Node& to, const Shape& shape) {
    Message& message = prepare(from, to, shape);
    to.messenger.receive(message.received);
    from.messenger.send(message.sent);
    return message;
  }
  void finish(const Message& message) {
    turn_until([&] { return message.done(); });
    CHECK(message.intact());
  }
  void deliver(Node& from, Node& to, const Shape& shape) { finish(start(from, to, shape)); }

  void turn_until(const std::function<bool()>& done) {
    const Clock::time_point deadline = Clock::now() + std::chrono::seconds(40);
    while (!done()) {
      bool moved = false;
      for (Node& node : nodes_) {
        if (!node.frozen) moved |= node.turn();
        if (done()) return;
      }
      if (moved) continue;
      if (Clock::now() > deadline) FAIL("timed out", losses());
      nodes_.front().poller.poll(std::chrono::microseconds(200));
    }
  }
  void turn_for(Clock::duration span) {
    turn_until([end = Clock::now() + span] { return Clock::now() > end; });
  }

  std::string losses() const {
    std::string text;
    for (const Node& node : nodes_) {
      for (const auto& [peer, loss] : node.departures) text += "; " + loss;
    }
    return text;
  }

  bool has_floats = false;  // Its messages can be compressed.

 private:
  PeerId last_id_ = Token::random().words[0] / 2;
  std::map<PeerId, transport::Contact> contacts_;
  std::list<Message> messages_;
  std::list<Node> nodes_;
};

}  // namespace accl::test
