// Connections that break, and peers that stop, once RDMA is in use.

#include <iterator>

#include "guest.h"
#include "transport/rdma/memory.h"

namespace accl::test {
namespace {

using doctest::Contains;

TEST_CASE_FIXTURE(WarmPair, "a lane in error is made anew, and its pieces are pulled again") {
  for (const Place place : {Place::kHeap, Place::kArena}) {
    const Message& message = start(a, b, {3 * kMiB, place, place});
    turn_until([&] { return message.received.landed_bytes != 0; });
    b.turn();
    break_data_qps();
    finish(message);
  }
  CHECK(spy().counts.cm_connections >= 4);
  CHECK(spy().counts.sent_bytes < 16 * kKiB);
  CHECK(losses() == "");
}

TEST_CASE_FIXTURE(WarmPair, "lanes that cannot be made anew are done without") {
  const Override misdirected(spy().calls_closed_port, true);
  const Log log;
  break_data_qps();
  deliver(a, b, {600 * kKiB});
  CHECK(spy().counts.sent_bytes > 600 * kKiB);
  CHECK(log.text().c_str() == Contains(("do without an RDMA connection from " + device()).c_str()));
}

TEST_CASE_FIXTURE(WarmPair, "the notes' queue pair in error loses the peer, and names the device") {
  const Message* message = nullptr;
  SUBCASE("idle") {}
  SUBCASE("mid-transfer") {
    message = &start(a, b, {8 * kMiB});
    turn_until([&] { return message->received.landed_bytes != 0; });
  }
  break_pair(spy().pairs.front());
  turn_until([&] { return !a.departures.empty() && !b.departures.empty(); });
  for (const std::string& loss : {a.departures[b.id], b.departures[a.id]}) {
    CHECK(loss.c_str() == Contains(("lost its RDMA connection (" + device()).c_str()));
    CHECK(loss.c_str() == Contains("NCCL_IB_HCA"));
  }
  CHECK((message == nullptr || message->sent.state == Request::State::kPending));
  a.messenger.drop(kGroup);
  b.messenger.drop(kGroup);
  deliver(a, b, {100 * kKiB});  // Over a new link.
}

TEST_CASE_FIXTURE(WarmPair,
                  "a send from staging memory that is dropped vouches for no false byte") {
  Message& dropped = start(a, b, {3 * kMiB, Place::kArena, Place::kArena});
  const std::vector<std::byte> truth(dropped.sent.data.begin(), dropped.sent.data.end());
  turn_until([&] { return spy().counts.written_bytes != 0; });
  a.messenger.drop(kGroup);
  std::memset(dropped.sent.data.data(), 0, truth.size());
  deliver(a, b, {.bytes = 600 * kKiB, .group = kOtherGroup});
  turn_for(std::chrono::milliseconds(200));
  std::size_t true_bytes = 0;
  constexpr std::size_t kPiece = transport::rdma::Slots::kBytes;
  for (std::size_t offset = 0; offset < truth.size(); offset += kPiece) {
    const auto piece = dropped.received.data.subspan(offset, kPiece);
    if (same(piece, std::span(truth).subspan(offset, kPiece))) true_bytes += kPiece;
  }
  CHECK(dropped.received.landed_bytes <= true_bytes);
  CHECK(dropped.received.state == Request::State::kPending);
  CHECK(losses() == "");
}

TEST_CASE("frozen peers that hold every slot block no other, and finish when they wake") {
  const Setting only_rdma("ACCL_TRANSPORT", "rdma");
  Cluster cluster;
  Node& hub = cluster.add();
  std::vector<std::pair<Node*, Message*>> sleepers;
  for (int count = 0; count < 3; ++count) {
    Node& peer = cluster.add();
    cluster.deliver(peer, hub, {100 * kKiB});
    cluster.turn_for(std::chrono::milliseconds(100));
    sleepers.emplace_back(&peer, &cluster.start(peer, hub, {count == 0 ? 2 * kMiB : 300 * kKiB}));
    peer.turn();
    peer.frozen = true;
    cluster.turn_for(std::chrono::milliseconds(100));
  }
  spy().reset_counts();
  cluster.deliver(cluster.add(), hub, {300 * kKiB});
  CHECK(spy().counts.written_bytes == 0);
  for (const auto& [peer, message] : sleepers) peer->frozen = false;
  for (const auto& [peer, message] : sleepers) cluster.finish(*message);
}

// It runs last of all, since Soft-RoCE serves no rdma_cm afterwards.
TEST_CASE_FIXTURE(WarmPair, "a port that goes down mid-transfer is named" * doctest::skip()) {
  const Message& message = start(a, b, {4 * kMiB});
  turn_until([&] { return message.received.landed_bytes != 0; });
  const Change down("ip link set net0 down", "ip link set net0 up; sleep 0.3");
  turn_until([&] { return !a.departures.empty() && !b.departures.empty(); });
  CHECK(losses().c_str() == Contains((device() + ":1 is down: check its cable").c_str()));
  CHECK(!message.done());
}

TEST_CASE("ranks leave no descriptor behind") {
  const auto descriptors_after_a_pair = [] {
    {
      const WarmPair pair;
    }
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const auto first = descriptors_after_a_pair();  // librdmacm opens its devices once, for good.
  CHECK(descriptors_after_a_pair() == first);
}

}  // namespace
}  // namespace accl::test
