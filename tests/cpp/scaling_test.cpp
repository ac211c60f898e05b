// What must not grow with the ranks or the message. These count work, and time nothing.

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <latch>
#include <mutex>
#include <numeric>
#include <random>

#include "accl/explain.h"
#include "plan/cost.h"
#include "runtime/comm/arguments.h"
#include "thread_ranks.h"
#include "transport/core/messenger.h"

namespace accl::test::scaling {
namespace {

using transport::Frame;
using transport::FrameKind;
using transport::PeerId;
using transport::Request;

struct Wire {
  int looks = 0;
  int posts = 0;
  std::deque<Frame> arriving;
  bool broken = false;
};

class CountingLink final : public transport::Link {
 public:
  explicit CountingLink(Wire& wire) : wire_(wire) {}

  void post(const Frame&, std::span<const std::byte>) override { ++wire_.posts; }
  void write(std::uint64_t, std::span<const std::byte>) override {}
  void withdraw(std::uint64_t) override {}
  void expect() override {}
  bool progress(transport::LinkListener& listener) override {
    ++wire_.looks;
    if (wire_.broken) throw Error(ErrorCode::kPeerLost, "has died");
    const std::deque<Frame> frames = std::exchange(wire_.arriving, {});
    for (const Frame& frame : frames) listener.on_note(frame, {});
    return !frames.empty();
  }
  transport::Attention attention() const override { return transport::Attention::kNone; }
  bool flushed() const override { return true; }

 private:
  Wire& wire_;
};

// A rank with links to peers 1 to 1000, which have all been idle for a while.
struct Hub : transport::GroupListener {
  static constexpr std::uint64_t kId = 1;

  Hub() {
    messenger.open(kId, *this);
    for (PeerId peer = 1; peer < wires.size(); ++peer) {
      messenger.add(peer, std::make_unique<CountingLink>(wires[peer]));
    }
    idle();
  }

  void on_control(PeerId peer, std::span<const std::byte>) override { heard.push_back(peer); }
  void on_departure(PeerId peer, const std::string&) override { lost.push_back(peer); }

  void idle() {
    for (int tick = 0; tick < 10; ++tick) messenger.tick();
  }
  int links_in_a_pass() {
    for (Wire& wire : wires) wire.looks = 0;
    messenger.progress();
    return static_cast<int>(std::ranges::count(wires, 1, &Wire::looks));
  }
  void message_from(PeerId peer) {
    wires[peer].arriving.push_back({.group = kId});
    messenger.tick();
    messenger.progress();
  }
  Request& receive(PeerId peer) {
    messenger.receive(requests.emplace_back(Request{.peer = peer, .group = kId}));
    return requests.back();
  }

  std::vector<Wire> wires{1001};
  std::deque<Request> requests;
  std::vector<PeerId> heard;
  std::vector<PeerId> lost;
  transport::Messenger messenger{5000};
};

Question on_hosts(int hosts, std::size_t bytes, Collective collective = Collective::kAllReduce) {
  return {.collective = collective,
          .block_bytes = bytes,
          .ranks_per_host = 8,
          .hosts = hosts,
          .on_device = true};
}

TEST_CASE_FIXTURE(Hub, "a peer that is linked again gets no credit or grant for its lost link") {
  wires[7].arriving.assign(3000, {.group = kId, .tag = 1});
  wires[7].arriving.push_back({.kind = FrameKind::kOffer, .group = kId, .message = 1});
  idle();
  wires[7].broken = true;
  idle();
  messenger.progress();
  REQUIRE(lost == std::vector<PeerId>{7});

  wires[7] = {};
  messenger.add(7, std::make_unique<CountingLink>(wires[7]));
  CHECK(receive(7).state == Request::State::kPending);
  messenger.drop(kId);
  CHECK(wires[7].posts == 0);
}

TEST_CASE_FIXTURE(Hub, "a pass looks only at the links that are in use") {
  CHECK(links_in_a_pass() == 0);
  const Request& awaited = receive(7);
  messenger.send_control(9, kId, {});
  CHECK(links_in_a_pass() == 2);
  idle();
  CHECK(links_in_a_pass() == 1);
  wires[7].arriving.push_back({.group = kId});
  messenger.progress();
  CHECK(awaited.state == Request::State::kDone);

  const Request& from_any = receive(transport::kAnyPeer);
  idle();
  wires[800].arriving.push_back({.group = kId});
  messenger.progress();
  CHECK(from_any.peer == 800);
  idle();
  CHECK(links_in_a_pass() == 0);
}

TEST_CASE_FIXTURE(Hub, "a tick hears the news of a resting link") {
  wires[3].arriving.push_back({.kind = FrameKind::kControl, .group = kId});
  wires[4].broken = true;
  messenger.tick();
  CHECK(heard == std::vector<PeerId>{3});
  CHECK(lost == std::vector<PeerId>{4});
  CHECK(links_in_a_pass() == 1);
}

TEST_CASE_FIXTURE(Hub, "receives from one peer and from any match in order") {
  for (const PeerId peer : {900, 20, 500}) message_from(peer);
  CHECK(receive(20).state == Request::State::kDone);
  CHECK(receive(transport::kAnyPeer).peer == 900);
  CHECK(receive(transport::kAnyPeer).peer == 500);

  const std::array posted{&receive(30), &receive(transport::kAnyPeer), &receive(30)};
  for (const Request* next : posted) {
    CHECK(next->state == Request::State::kPending);
    message_from(30);
    CHECK(next->state == Request::State::kDone);
  }
}

TEST_CASE("a root whose links have rested still gathers, and hears from any rank") {
  constexpr int kRanks = 68;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 4096));
  setrlimit(RLIMIT_NOFILE, &limit);
  const ScopedSetting tcp("ACCL_TRANSPORT", "tcp");
  std::mutex turn;
  std::latch connected(kRanks);
  run_ranks(kRanks, [&](Communicator& comm) {
    std::vector<std::int32_t> own{comm.rank()};
    // One at a time. A root that is too busy with handshakes to answer makes the ranks ask each
    // other, and a few cores cannot bear the handshakes of all those pairs.
    if (std::vector<std::int32_t> note(1); comm.rank() == 0) {
      for (int count = 1; count < kRanks; ++count) {
        const int source = comm.receive(buffer_of(note), kAnySource, 1).source();
        comm.send(buffer_of(note), source, 1);
      }
    } else {
      const std::scoped_lock lock(turn);
      comm.send(buffer_of(note), 0, 1);
      comm.receive(buffer_of(note), 0, 1);
    }
    connected.arrive_and_wait();

    std::vector<std::int32_t> expected(kRanks);
    std::iota(expected.begin(), expected.end(), 0);
    for (int round = 0; round < 2; ++round) {
      std::vector<std::int32_t> all(kRanks);
      comm.gather(buffer_of(own), std::array{buffer_of(all)}, 0);
      if (comm.rank() == 0) CHECK(all == expected);
      std::this_thread::sleep_for(std::chrono::milliseconds(350));
    }
    if (comm.rank() == 41) comm.send(buffer_of(own), 0, 0);
    if (comm.rank() != 0) return;
    comm.receive(buffer_of(own), kAnySource, 0);
    CHECK(own[0] == 41);
  });
}

TEST_CASE("among many blocks, an all_to_all's overlaps are judged as if pair by pair") {
  constexpr int kRanks = 40;
  std::vector<std::int32_t> memory(16 * kRanks);
  std::mt19937 random(3);
  std::array<int, 3> seen{};
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<Buffer> inputs;
    for (int rank = 0; rank < kRanks; ++rank) {
      inputs.push_back({&memory[8 * rank], random() % 5, DataType::kInt32});
    }
    std::ranges::shuffle(inputs, random);
    std::vector<Buffer> outputs = inputs;
    const auto start = [](const Buffer& one) { return static_cast<std::int32_t*>(one.data); };
    for (Buffer& output : outputs) {
      if (trial % 3 == 0 || random() % 2 == 0) output.data = start(output) + 4;
    }
    Buffer& odd = (trial % 2 == 0 ? inputs : outputs)[1 + (random() % (kRanks - 1))];
    odd = {&memory[random() % (12 * kRanks)], random() % 12, DataType::kInt32};

    enum Verdict : std::uint8_t { kApart, kInPlace, kRefused };
    Verdict expected = kApart;
    for (int in = 0; in < kRanks; ++in) {
      for (int out = 0; out < kRanks; ++out) {
        const Buffer& a = inputs[in];
        const Buffer& b = outputs[out];
        if (std::max(start(a), start(b)) >= std::min(start(a) + a.count, start(b) + b.count))
          continue;
        const bool same = in == out && a.data == b.data && a.count == b.count;
        expected = std::max(expected, same ? kInPlace : kRefused);
      }
    }
    ++seen[expected];
    runtime::CallBuilder builder(Collective::kAllToAll, 0, kRanks);
    builder.set_input(Blocks(inputs));
    builder.set_output(Blocks(outputs));
    if (expected == kRefused) {
      CHECK_THROWS_WITH(builder.finish(), doctest::Contains("overlap"));
    } else {
      CHECK(builder.finish().in_place == (expected == kInPlace));
    }
  }
  CHECK(std::ranges::min(seen) > 10);
}

TEST_CASE("an all_reduce's peers and messages grow as the logarithm of the hosts") {
  for (const unsigned hosts : {16, 128, 2048}) {
    const auto rounds = static_cast<std::size_t>(std::countr_zero(hosts));
    for (const std::size_t bytes : {std::size_t{8}, 2 * kMiB, 1024 * kMiB}) {
      INFO(hosts, " hosts, ", bytes, " bytes");
      const Footprint needs = footprint(on_hosts(static_cast<int>(hosts), bytes));
      CHECK(std::cmp_less_equal(needs.peers, rounds));
      const std::size_t slices = 4 + (bytes / kMiB / 3);  // A few, to fill the pipeline.
      CHECK(needs.messages <= 2 * rounds * slices);
    }
  }
}

TEST_CASE("a large call stays near its bound on any number of hosts") {
  for (const Collective collective :
       {Collective::kAllReduce, Collective::kAllGather, Collective::kReduceScatter}) {
    for (const int hosts : {100, 2000, 2048}) {
      INFO(static_cast<int>(collective), " on ", hosts, " hosts");
      const std::size_t blocks = collective == Collective::kAllReduce ? 1 : 8 * hosts;
      const Explanation answer = explain(on_hosts(hosts, 1024 * kKiB / blocks * kKiB, collective));
      CHECK(answer.bids.front().seconds < 1.02 * answer.bound_seconds);
    }
  }
}

TEST_CASE("a rank's memory does not grow with the message, nor faster than the ranks") {
  const auto memory = [](const Question& question) {
    const Footprint needs = footprint(question);
    return needs.staging_bytes + needs.plan_bytes + needs.table_bytes + needs.link_bytes;
  };
  for (const Collective collective : {Collective::kAllReduce, Collective::kAllGather,
                                      Collective::kReduceScatter, Collective::kBroadcast}) {
    INFO(static_cast<int>(collective));
    const std::size_t large = memory(on_hosts(512, 1024 * kMiB, collective));
    CHECK(large == memory(on_hosts(512, 10240 * kMiB, collective)));
    CHECK(large < 48 * kMiB);
    CHECK(footprint(on_hosts(512, 1024 * kMiB, collective)).plan_bytes <=
          10 * footprint(on_hosts(64, 1024 * kMiB, collective)).plan_bytes);
  }
}

TEST_CASE("the model charges for every message that a long ring sends") {
  const ScopedSetting ring("ACCL_ALGO", "ring");
  const Question question = on_hosts(128, 1024 * kMiB);
  const auto messages = static_cast<double>(footprint(question).messages);
  CHECK(explain(question).bids.front().seconds ==
        doctest::Approx(messages * plan::Rates().message_seconds).epsilon(0.02));
  // Only one of a host's ranks sends to another host.
  CHECK(explain(question).busiest_link.bytes == doctest::Approx(2.0 * 1024 * kMiB).epsilon(0.01));
}

TEST_CASE("given rates change the times, and not the choice") {
  Question question = on_hosts(4, 1024 * kMiB);
  const Explanation nominal = explain(question);
  question.rates.network = plan::Rates().network_bytes_per_second / 10;
  const Explanation slow = explain(question);
  CHECK(slow.bids[0].description == nominal.bids[0].description);
  CHECK(slow.bids[0].seconds == doctest::Approx(10 * nominal.bids[0].seconds).epsilon(0.01));
  CHECK(slow.bound_seconds == doctest::Approx(10 * nominal.bound_seconds).epsilon(0.01));
  question.compression = Compression::kBFloat16;
  CHECK(explain(question).bids[0].seconds ==
        doctest::Approx(slow.bids[0].seconds / 2).epsilon(0.01));
  question.rates.pcie = -1;
  CHECK_THROWS_WITH(explain(question), doctest::Contains("the pcie rate is -1"));
}

}  // namespace
}  // namespace accl::test::scaling
