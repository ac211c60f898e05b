// What a transfer costs, counted at the verbs, since an emulator's speed says nothing.

#include <thread>

#include "guest.h"
#include "transport/rdma/memory.h"

namespace accl::test {
namespace {

using transport::rdma::Slots;

constexpr std::size_t kLarge = 4 * kMiB;
constexpr std::size_t kPieces = kLarge / Slots::kBytes;

bool lies_in(std::uintptr_t address, std::span<const std::byte> memory) {
  return address - reinterpret_cast<std::uintptr_t>(memory.data()) < memory.size();
}

TEST_CASE_FIXTURE(WarmPair, "a large message takes no registration, and one completion a slot") {
  Place place = Place::kArena;
  SUBCASE("between staging slots, with no copy") {
    deliver(a, b, {40 * kKiB, place, place});
    spy().reset_counts();
  }
  SUBCASE("between users' buffers, with one copy at each end") { place = Place::kHeap; }
  const Message& message = start(a, b, {kLarge, place, place});
  finish(message);

  const Counts& counts = spy().counts;
  CHECK(counts.registrations == 0);
  CHECK(counts.written_bytes == kLarge);
  CHECK(counts.signalled_writes == kPieces);
  // The offer and the acknowledgement, and one for every 16 pulls on each data QP.
  CHECK(counts.signalled_sends <= 4 + (kPieces / 16));
  CHECK(counts.sent_bytes < 100 * kPieces);
  for (const Spy::Write& write : spy().writes) {
    CHECK(lies_in(write.source, message.sent.data) == (place == Place::kArena));
    CHECK(lies_in(write.target, message.received.data) == (place == Place::kArena));
  }
  for (const auto& [key, registration] : spy().registered) {
    for (const std::span<std::byte> data : {message.sent.data, message.received.data}) {
      const auto address = reinterpret_cast<std::uintptr_t>(data.data());
      if (place == Place::kHeap) CHECK(!lies_in(address, registration.bytes));
    }
  }
}

TEST_CASE_FIXTURE(WarmPair, "a small message is one packet") {
  deliver(a, b, {1000});
  CHECK(spy().counts.signalled_sends == 1);
  CHECK(spy().counts.written_bytes == 0);
}

TEST_CASE("nothing is registered until a call needs a peer") {
  Cluster cluster;
  Node& a = cluster.add();
  Node& b = cluster.add();
  a.messenger.send_control(b.id, kGroup, {});
  cluster.turn_until([&] { return !b.notes.empty(); });
  CHECK(spy().registered.empty());
}

TEST_CASE("a rank registers at most 64 MiB, and stages what does not fit") {
  const Setting only_rdma("ACCL_TRANSPORT", "rdma");
  const Log log;
  Cluster cluster;
  const Mapping large(create_shared_memory("large", 32 * kMiB), 32 * kMiB);
  const Mapping extra(create_shared_memory("extra", 8 * kMiB), 8 * kMiB);
  Node& a = cluster.add();
  Node& b = cluster.add();
  a.network.expose(large.bytes());
  a.network.expose(extra.bytes());
  for (const auto memory : {large.bytes(), a.shm.arena().pool(), extra.bytes()}) {
    Message& message = cluster.prepare(a, b, {100 * kKiB});
    fill(message.sent.data = memory.first(100 * kKiB), 1);
    b.messenger.receive(message.received);
    a.messenger.send(message.sent);
    cluster.finish(message);
    CHECK(lies_in(spy().writes.back().source, memory) == (memory.data() != extra.bytes().data()));
  }
  cluster.remove(b);
  std::size_t bytes = 0;
  for (const auto& [key, registration] : spy().registered) bytes += registration.bytes.size();
  CHECK(bytes > 60 * kMiB);
  CHECK(bytes <= 64 * kMiB);
  CHECK(log.text().c_str() == doctest::Contains("one more copy"));
}

TEST_CASE_FIXTURE(WarmPair, "a rank sleeps on the completion channel, and a packet wakes it") {
  for (int round = 0; round < 3; ++round) {
    Message& message = prepare(a, b, {8});
    b.messenger.receive(message.received);
    while (b.poller.poll(std::chrono::milliseconds(50))) b.turn();
    const std::jthread sender([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      a.messenger.send(message.sent);
      a.turn();
    });
    int wakings = 0;
    for (; message.received.state != Request::State::kDone; ++wakings) {
      REQUIRE(b.poller.poll(std::chrono::seconds(20)));
      b.turn();
    }
    CHECK(wakings <= 2);
  }
}

// Soft-iWARP's provider takes the 145th page of a process's queues for an error.
TEST_CASE("many peers share a rank's slots, and the later ones get small packets" *
          doctest::skip(is_iwarp())) {
  const Setting only_rdma("ACCL_TRANSPORT", "rdma");
  Cluster cluster;
  Node& hub = cluster.add();
  std::vector<Message*> messages;
  for (int peer = 0; peer < 17; ++peer) {
    Node& spoke = cluster.add();
    messages.push_back(&cluster.start(hub, spoke, {5000}));
    if (peer >= 7) messages.push_back(&cluster.start(spoke, hub, {100 * kKiB}));
  }
  for (const Message* message : messages) cluster.finish(*message);
}

}  // namespace
}  // namespace accl::test
