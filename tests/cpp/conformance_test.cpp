// What every transport must do. Each case runs on shared memory and on the network, which is TCP
// or RDMA as the machine and ACCL_TRANSPORT decide.

#include "conformance.h"

#include <random>

#include "scoped_setting.h"

namespace accl::test {
namespace {

using std::chrono::milliseconds;
using transport::Channel;
using transport::kMostNoteBytes;

class Pair : public Cluster {
 public:
  Pair() {
    SUBCASE("shm") { share_memory(a, b); }
    SUBCASE("network") {}
  }

  // Under way, with most of it still to go.
  Message& start_large(const Shape& shape) {
    Message& message = start(a, b, shape);
    turn_until([&] { return message.received.landed_bytes != 0; });
    return message;
  }

  Node& a = add();
  Node& b = add();
};

TEST_CASE_FIXTURE(Pair, "a message of any size arrives whole, and touches nothing else") {
  for (const std::size_t bytes :
       {0UL, 1UL, 4UL, 5UL, 4036UL, 4037UL, kMostNoteBytes, kMostNoteBytes + 1, 256 * kKiB}) {
    CAPTURE(bytes);
    deliver(a, b, {bytes});
    deliver(b, a, {bytes, Place::kArena, Place::kArena});
  }
  for (const Place from : {Place::kHeap, Place::kArena}) {
    for (const Place to : {Place::kHeap, Place::kArena})
      deliver(a, b, {(512 * kKiB) + 1, from, to});
  }
}

TEST_CASE_FIXTURE(Pair, "messages with one tag match in the order they were posted") {
  std::vector<Message*> messages;
  for (const std::size_t bytes : {100UL, 100 * kKiB, 100UL, 0UL, 100 * kKiB, 100UL}) {
    a.messenger.send(messages.emplace_back(&prepare(a, b, {bytes}))->sent);
  }
  for (Message* message : messages) b.messenger.receive(message->received);
  for (const Message* message : messages) finish(*message);
}

TEST_CASE_FIXTURE(Pair, "a flood at a rank that is not looking loses nothing") {
  deliver(a, b, {1});
  b.frozen = true;
  std::vector<Message*> messages;
  for (int count = 0; count < 300; ++count) {
    a.messenger.send(messages.emplace_back(&prepare(a, b, {count % 3 == 0 ? 3000UL : 8UL}))->sent);
    a.turn();
  }
  turn_for(milliseconds(50));
  CHECK(messages.back()->sent.state == Request::State::kPending);  // Its credit ran out.
  b.frozen = false;
  for (Message* message : messages) b.messenger.receive(message->received);
  for (const Message* message : messages) finish(*message);
}

TEST_CASE_FIXTURE(Pair, "messages that no one receives delay no other") {
  for (int count = 0; count < 10; ++count) {
    a.messenger.send(prepare(a, b, {.bytes = kMostNoteBytes, .tag = 1}).sent);
  }
  const Message& unwanted = [&]() -> Message& {
    Message& message = prepare(a, b, {.bytes = kMiB, .tag = 2});
    a.messenger.send(message.sent);
    return message;
  }();
  deliver(a, b, {.bytes = kMostNoteBytes});
  deliver(a, b, {.bytes = 8, .channel = Channel::kHostTransfer});
  deliver(a, b, {.bytes = 100 * kKiB});
  CHECK(unwanted.sent.state == Request::State::kPending);
}

TEST_CASE_FIXTURE(Pair, "a send that is queued behind a long one has pulses, if it is wanted") {
  deliver(a, b, {40 * kKiB});
  Message& unwanted = prepare(a, b, {.bytes = kMiB, .tag = 2});
  a.messenger.send(unwanted.sent);
  const Message& first = start(a, b, {24 * kMiB});
  const Message& second = start(a, b, {24 * kMiB});
  turn_until([&] { return first.received.landed_bytes != 0; });
  b.messenger.tick();
  turn_until([&] { return first.sent.pulses != 0; });
  CHECK(second.sent.pulses == 1);
  CHECK(second.received.pulses == 1);
  CHECK(unwanted.sent.pulses == 0);
}

TEST_CASE_FIXTURE(Pair, "random traffic both ways arrives") {
  std::mt19937 random(7);
  const auto place = [&] { return random() % 2 == 0 ? Place::kHeap : Place::kArena; };
  std::vector<Message*> messages;
  std::vector<std::function<void()>> postings;
  for (std::uint64_t tag = 0; tag < 80; ++tag) {
    Node& from = random() % 2 == 0 ? a : b;
    Node& to = &from == &a ? b : a;
    const std::size_t bytes = random() % (std::size_t{2} << (random() % 19));
    Message* message = messages.emplace_back(&prepare(from, to, {bytes, place(), place(), tag}));
    postings.emplace_back([&from, message] { from.messenger.send(message->sent); });
    postings.emplace_back([&to, message] { to.messenger.receive(message->received); });
  }
  std::ranges::shuffle(postings, random);
  for (const auto& post : postings) {
    post();
    (random() % 2 == 0 ? a : b).turn();
  }
  for (const Message* message : messages) finish(*message);
}

TEST_CASE("floats cross the network compressed, with helper threads, and arrive whole") {
  const ScopedSetting lossless("ACCL_LOSSLESS", "1");
  Cluster cluster;
  cluster.has_floats = true;
  Node& a = cluster.add();
  Node& b = cluster.add();
  for (Node* node : {&a, &b}) node->network.threads().limit_to(2);
  cluster.deliver(a, b, {600 * kKiB});  // So that the link has its connections.
  const transport::Traffic before = a.messenger.traffic(b.id);
  std::vector<const Message*> messages;
  for (const Place from : {Place::kHeap, Place::kArena}) {
    for (const Place to : {Place::kHeap, Place::kArena}) {
      for (const std::size_t bytes : {kMiB + 1, (300 * kKiB) + 7, 40 * kKiB}) {
        messages.push_back(&cluster.start(a, b, {bytes, from, to}));
      }
      messages.push_back(&cluster.start(b, a, {500 * kKiB, from, to}));
    }
  }
  for (const Message* message : messages) cluster.finish(*message);
  const transport::Traffic after = a.messenger.traffic(b.id);
  CHECK(after.saved_bytes - before.saved_bytes > (after.sent_bytes - before.sent_bytes) / 4);
}

TEST_CASE_FIXTURE(Pair, "a message of another size is refused, and none of it lands") {
  for (const std::size_t bytes : {100UL, 100 * kKiB}) {
    Message& message = prepare(a, b, {bytes, Place::kArena, Place::kArena});
    message.received.data = message.received.data.first(bytes - 1);
    b.messenger.receive(message.received);
    a.messenger.send(message.sent);
    turn_until([&] { return message.received.state == Request::State::kRefused; });
    deliver(a, b, {100 * kKiB});
    CHECK(message.received.sent_bytes == bytes);
    CHECK(is_blank(message.received.data));
  }
}

TEST_CASE_FIXTURE(Pair, "control notes keep their order among messages, from the first on") {
  std::size_t sent = 0;
  for (int round = 0; round < 40; ++round) {
    for (int count = 0; count < 3; ++count)
      a.messenger.send_control(b.id, kGroup, bytes_of(sent++));
    const Message& message = start(a, b, {8});
    a.messenger.send_control(b.id, kGroup, bytes_of(sent++));
    finish(message);
    CHECK(b.notes.size() >= sent - 1);
  }
  turn_until([&] { return b.notes.size() == sent; });
  for (std::size_t index = 0; index < sent; ++index) CHECK(same(b.notes[index], bytes_of(index)));
}

TEST_CASE_FIXTURE(Pair, "a rank that closes and ends still delivers what it sent") {
  Message& last = prepare(a, b, {kMostNoteBytes});
  const std::vector<std::byte> expected(last.sent.data.begin(), last.sent.data.end());
  const PeerId leaver = a.id;
  a.messenger.send(last.sent);
  a.messenger.close(kGroup, std::span(&b.id, 1));
  turn_until([&] { return a.messenger.delivered(); });
  remove(a);
  turn_until([&] { return b.departures.contains(leaver) && !b.messenger.knows(leaver); });
  CHECK(b.departures[leaver] == "");
  b.messenger.receive(last.received);
  CHECK(last.received.state == Request::State::kDone);
  CHECK(same(last.received.data, expected));
}

TEST_CASE_FIXTURE(Pair, "nothing lands in a receive after its group is dropped") {
  for (const Place place : {Place::kArena, Place::kHeap}) {
    Message& dropped = start_large({3 * kMiB, Place::kHeap, place});
    const Message& other = start(a, b, {.bytes = 600 * kKiB, .to = place, .group = kOtherGroup});
    b.turn();
    b.messenger.drop(kGroup);
    std::memset(dropped.received.data.data(), static_cast<int>(kBlank), 3 * kMiB);
    finish(other);
    turn_for(milliseconds(100));
    CHECK(is_blank(dropped.received.data));
    a.messenger.drop(kGroup);
  }
  CHECK(losses() == "");
}

TEST_CASE("no helper thread touches a message after its group is dropped") {
  Cluster cluster;
  Node& a = cluster.add();
  Node& b = cluster.add();
  cluster.deliver(a, b, {600 * kKiB});
  for (std::size_t trial = 0; trial < 20; ++trial) {
    for (Node* node : {&a, &b}) {
      ThreadPool& threads = node->network.threads();
      threads.limit_to(2);
      while (threads.helpers() < 2)
        threads.share(3, [](std::size_t) { std::this_thread::sleep_for(milliseconds(1)); });
    }
    Message& dropped = cluster.start(a, b, {3 * kMiB});
    cluster.turn_until([&] { return dropped.received.landed_bytes > trial * 64 * kKiB; });
    b.messenger.drop(kGroup);
    std::ranges::fill(dropped.received.data, kBlank);
    a.messenger.drop(kGroup);
    std::ranges::fill(dropped.sent.data, std::byte{0});
    cluster.deliver(a, b, {.bytes = 600 * kKiB, .group = kOtherGroup});
    CHECK(is_blank(dropped.received.data));
  }
  CHECK(cluster.losses() == "");
}

TEST_CASE_FIXTURE(Pair, "a send whose group is dropped never completes with other bytes") {
  Message& dropped = start_large({3 * kMiB, Place::kHeap, Place::kArena});
  const std::vector<std::byte> truth(dropped.sent.data.begin(), dropped.sent.data.end());
  const Message& other = start(a, b, {.bytes = 600 * kKiB, .group = kOtherGroup});
  a.turn();
  a.messenger.drop(kGroup);
  std::memset(dropped.sent.data.data(), 0, truth.size());
  finish(other);
  turn_for(milliseconds(100));
  std::size_t true_bytes = 0;
  for (std::size_t offset = 0; offset < truth.size(); offset += kKiB) {
    const auto block = dropped.received.data.subspan(offset, kKiB);
    if (same(block, std::span(truth).subspan(offset, kKiB))) true_bytes += kKiB;
  }
  // A piece need not end on a block's bound.
  CHECK(true_bytes + (128 * kKiB) >= dropped.received.landed_bytes);
  CHECK((dropped.received.state != Request::State::kDone || true_bytes == truth.size()));
  CHECK(losses() == "");
}

TEST_CASE_FIXTURE(Pair, "a peer that ends mid-transfer is lost") {
  const Message& message = start_large({8 * kMiB});
  const PeerId gone = b.id;
  remove(b);
  turn_until([&] { return a.departures.contains(gone); });
  CHECK(a.departures[gone].c_str() == doctest::Contains("has died"));
  CHECK(message.sent.state == Request::State::kPending);
}

TEST_CASE_FIXTURE(Pair, "a peer that ends while nothing is sent is lost") {
  deliver(a, b, {8});
  turn_for(milliseconds(100));
  const PeerId gone = a.id;
  remove(a);
  turn_until([&] { return b.departures.contains(gone); });
  CHECK(b.departures[gone].c_str() == doctest::Contains("has died"));
}

}  // namespace
}  // namespace accl::test
