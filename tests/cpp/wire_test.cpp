// What a rank makes of bad bytes from a mock peer, over loopback.

#include "base/wire.h"

#include <doctest/doctest.h>
#include <sys/socket.h>

#include <algorithm>
#include <limits>

#include "accl/info.h"
#include "base/settings.h"
#include "runtime/bootstrap/rendezvous.h"
#include "thread_ranks.h"
#include "transport/core/messenger.h"
#include "transport/socket/local_socket.h"
#include "transport/tcp/tcp_transport.h"

namespace accl::transport {
namespace {

using doctest::Contains;

constexpr PeerId kOwnId = 1;
constexpr PeerId kMockId = 3;
constexpr std::uint64_t kGroup = 9;
constexpr std::size_t kMessageBytes = 100;
constexpr std::byte kUntouched{0x55};

void turn_until(Poller& poller, const std::function<bool()>& done) {
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(20);
  while (!done()) {
    if (Clock::now() > deadline) FAIL("timed out");
    poller.poll(std::chrono::milliseconds(1));
  }
}

// A real rank's transport with a receive posted, and a peer that writes whatever it is told to.
class MockedRank : public GroupListener {
 public:
  MockedRank() {
    messenger_.open(kGroup, *this);
    tcp_.listen(Reach::kLoopback);
    Dialer dialer(poller_, tcp_.routes_to(tcp_.contact()), tcp_.contact().port,
                  {.token = tcp_.contact().secret, .sender = kMockId});
    run_until([&] { return (mock_ = dialer.progress()) != nullptr; });
    run_until([&] { return messenger_.knows(kMockId); });
    messenger_.receive(request);
  }

  void on_control(PeerId, std::span<const std::byte>) override {}
  void on_departure(PeerId, const std::string& loss) override { loss_ = loss; }

  void run_until(const std::function<bool()>& done) {
    turn_until(poller_, [&] {
      tcp_.progress([&](PeerId peer, bool, std::unique_ptr<Link> link) {
        messenger_.add(peer, std::move(link));
      });
      messenger_.progress();
      return done();
    });
  }

  void write(std::span<const std::byte> bytes) {
    run_until([&] { return (bytes = bytes.subspan(send_some(*mock_, bytes))).empty(); });
  }
  void write(const Frame& frame, std::size_t payload = 0) {
    write(WireWriter().put(frame).append(std::vector(payload, std::byte{1})).bytes());
  }
  void offer(std::uint64_t bytes = kMessageBytes) {
    write({.kind = FrameKind::kOffer, .group = kGroup, .message = 1, .amount = bytes});
  }
  void hang_up() { shutdown(mock_->fd(), SHUT_WR); }

  std::string loss() {
    run_until([&] { return loss_.has_value(); });
    return *loss_;
  }
  std::size_t bytes_touched() const {
    return memory.size() - static_cast<std::size_t>(std::ranges::count(memory, kUntouched));
  }

  std::vector<std::byte> memory = std::vector(3 * kMessageBytes, kUntouched);
  Request request{.peer = kMockId,
                  .group = kGroup,
                  .data = std::span(memory).subspan(kMessageBytes, kMessageBytes)};

 private:
  Poller poller_;
  TcpTransport tcp_{poller_, kOwnId, Token::random(), [](PeerId) { return std::nullopt; }};
  Messenger messenger_{kOwnId};
  std::unique_ptr<Socket> mock_;
  std::optional<std::string> loss_;
};

Frame piece(std::uint64_t offset, std::uint32_t length, std::uint64_t message = 1) {
  return {.kind = FrameKind::kData, .length = length, .message = message, .amount = offset};
}

TEST_CASE_FIXTURE(MockedRank, "pieces land in any order, and those of no message are skipped") {
  offer();
  write(piece(60, 40), 40);
  write(piece(0, 70000, 2), 70000);
  write(piece(0, 60), 60);
  run_until([&] { return request.state == Request::State::kDone; });
  CHECK(std::ranges::count(request.data, std::byte{1}) == kMessageBytes);
  CHECK(bytes_touched() == kMessageBytes);
}

TEST_CASE_FIXTURE(MockedRank, "data outside its message loses the peer, and lands nowhere") {
  offer();
  SUBCASE("too long") { write(piece(0, kMessageBytes + 1), kMessageBytes + 1); }
  SUBCASE("too far") { write(piece(kMessageBytes - 9, 10), 10); }
  SUBCASE("an offset that wraps") { write(piece(-std::uint64_t{5}, 10), 10); }
  SUBCASE("the longest length") { write(piece(0, std::numeric_limits<std::uint32_t>::max()), 10); }
  CHECK(loss().c_str() == Contains("past the end"));
  CHECK(bytes_touched() == 0);
}

TEST_CASE_FIXTURE(MockedRank, "a frame that breaks the protocol loses the peer") {
  const char* words = "";
  SUBCASE("too long") {
    write({.length = kMostNoteBytes + 1, .group = kGroup});
    words = "too long";
  }
  SUBCASE("kind") {
    write({.kind = static_cast<FrameKind>(200), .group = kGroup});
    words = "unknown kind";
  }
  SUBCASE("channel") {
    write({.channel = static_cast<Channel>(kChannelCount), .group = kGroup});
    words = "unknown channel";
  }
  SUBCASE("credit") {
    write({.kind = FrameKind::kCredit, .amount = 1});
    words = "did not owe";
  }
  SUBCASE("eager messages without end") {
    const Frame unwanted{.length = kMostNoteBytes, .group = kGroup, .tag = 1};
    for (int count = 0; count < 8; ++count) write(unwanted, kMostNoteBytes);
    words = "more than it had credit for";
  }
  SUBCASE("cut short") {
    write({.length = kMessageBytes, .group = kGroup}, kMessageBytes - 1);
    hang_up();
    words = "lost its connection";
  }
  CHECK(loss().c_str() == Contains(words));
  CHECK(request.state == Request::State::kPending);
  CHECK(bytes_touched() == 0);
}

TEST_CASE_FIXTURE(MockedRank, "a message of another size is refused") {
  SUBCASE("eager") { write({.length = kMessageBytes + 1, .group = kGroup}, kMessageBytes + 1); }
  SUBCASE("offered") { offer(std::numeric_limits<std::uint64_t>::max()); }
  run_until([&] { return request.state == Request::State::kRefused; });
  CHECK(bytes_touched() == 0);
}

TEST_CASE("a record is not read past its end") {
  WireWriter info;
  runtime::PeerInfo{.host_name = "b", .contact = {.addresses = {Address{}, Address{}}}}.write(info);
  for (std::size_t size = 0; size < info.bytes().size(); ++size) {
    WireReader reader(info.bytes().first(size));
    CHECK_THROWS_WITH(runtime::PeerInfo::read(reader), Contains("cut short"));
  }
  const auto huge = std::numeric_limits<std::uint32_t>::max();
  CHECK_THROWS_WITH(WireReader(bytes_of(huge)).get_text(), Contains("cut short"));
  CHECK_THROWS_WITH(WireReader(bytes_of(huge)).get_below(huge), Contains("out of range"));
}

TEST_CASE("a compact contact keeps the likeliest addresses that fit") {
  const Address v4 = resolve("198.18.0.1").front();
  const Address v6 = resolve("fd00::1").front();
  const Contact full{Token::random(), 5000, {v6, v4, v6, v6, v4}, "has no RDMA device"};
  const auto fitted = [&](std::size_t room) {
    WireWriter writer;
    full.write_compact(writer, room);
    CHECK(writer.bytes().size() <= room);
    WireReader reader(writer.bytes());
    const Contact contact = Contact::read_compact(reader);
    CHECK((contact.secret == full.secret && contact.port == full.port && !contact.no_rdma.empty()));
    std::string text;
    for (const Address& address : contact.addresses) text += address.text() + " ";
    return text;
  };
  CHECK(fitted(Contact::kLeastCompactBytes) == "fd00::1 ");
  CHECK(fitted(50) == "fd00::1 198.18.0.1 198.18.0.1 ");
  CHECK(fitted(104) == "fd00::1 198.18.0.1 fd00::1 fd00::1 198.18.0.1 ");
}

TEST_CASE("a rank or a size that is out of range fails start-up") {
  std::uint32_t rank = 1;
  std::uint32_t size = 2;
  SUBCASE("rank") { rank = 2; }
  SUBCASE("negative rank") { rank = std::numeric_limits<std::uint32_t>::max(); }
  SUBCASE("size") { size = runtime::kMostRanks + 1; }

  const UniqueId id = UniqueId::create();
  const auto bootstrap_id = runtime::BootstrapId::read(id);
  Poller poller;
  Dialer dialer(poller, connect_locally(bootstrap_id.socket_name(), Framing::kStream),
                {.token = bootstrap_id.token});
  std::unique_ptr<Socket> mock;
  turn_until(poller, [&] { return (mock = dialer.progress()) != nullptr; });
  const runtime::Entry entry{
      .version = concat(build_info().version, " (protocol ", kProtocolVersion, ")"),
      .rank = rank,
      .size = size,
      .timeout_ms = 20000,
      .settings = shared_settings()};
  const WireWriter record = runtime::make_record(entry.write());
  REQUIRE(send_some(*mock, record.bytes()) == record.bytes().size());
  CHECK_THROWS_WITH(Communicator(id, 0, 2, {.timeout = std::chrono::seconds(20)}),
                    Contains("out of range"));
}

}  // namespace
}  // namespace accl::transport
