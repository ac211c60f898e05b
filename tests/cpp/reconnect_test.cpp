// TCP links whose connections are cut, on loopback.

#include <doctest/doctest.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdlib>
#include <list>
#include <random>

#include "conformance.h"
#include "thread_ranks.h"
#include "transport/socket/local_socket.h"

namespace accl::test {
namespace {

using std::chrono::milliseconds;
using transport::Socket;

// Stands before a node's port, as a middlebox does. It takes bytes that it may never pass on.
class Relay {
 public:
  explicit Relay(transport::Contact& target) : port_(target.port) {
    transport::TcpListener listener = transport::listen_on_tcp(target.addresses, 0);
    target.port = listener.port;
    listener_ = std::move(listener.fds.front());
  }

  // How many bytes the next connection passes in one direction before both its ends are reset.
  std::function<std::size_t()> allowance = [] { return SIZE_MAX; };
  std::size_t cuts = 0;
  // Sees, and may change, the bytes of each read.
  std::function<void(std::span<std::byte>)> on_bytes = [](std::span<std::byte>) {};

  void turn() {
    while (Fd near = transport::accept_next(listener_.get())) {
      Pipe& pipe = pipes_.emplace_back();
      pipe.ends[0] = std::make_unique<Socket>(poller_, std::move(near));
      pipe.ends[1] = call();
      pipe.left = {allowance(), allowance()};
    }
    pipes_.remove_if([&](Pipe& pipe) {
      if (pipe.ends[1] && pass(pipe, 0) && pass(pipe, 1)) return false;
      if (!pipe.was_closed) reset(pipe);
      return true;
    });
  }

  void cut_all() {
    for (Pipe& pipe : pipes_) reset(pipe);
    cuts += pipes_.size();
    pipes_.clear();
  }
  std::size_t connections() const { return pipes_.size(); }

 private:
  struct Pipe {
    std::array<std::unique_ptr<Socket>, 2> ends;
    std::array<std::size_t, 2> left{};
    std::array<std::vector<std::byte>, 2> held;
    bool was_closed = false;
  };

  std::unique_ptr<Socket> call() {
    Fd fd = Fd::open("open a socket", [] { return socket(AF_INET, SOCK_STREAM, 0); });
    const sockaddr_in to{AF_INET, htons(port_), {htonl(INADDR_LOOPBACK)}};
    if (connect(fd.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to) != 0) return nullptr;
    return std::make_unique<Socket>(poller_, std::move(fd));
  }

  static void reset(const Pipe& pipe) {
    for (const auto& end : pipe.ends) {
      if (end) transport::reset_on_close(*end);
    }
  }

  // Returns whether the pipe lives on.
  bool pass(Pipe& pipe, std::size_t from) {
    std::vector<std::byte>& held = pipe.held[from];
    if (held.empty()) {
      const ssize_t got = recv(pipe.ends[from]->fd(), buffer_.data(), buffer_.size(), MSG_DONTWAIT);
      pipe.was_closed = got == 0;
      if (got <= 0) return got < 0 && errno == EAGAIN;
      held.assign(buffer_.begin(), buffer_.begin() + got);
      on_bytes(held);
    }
    const ssize_t sent = send(pipe.ends[1 - from]->fd(), held.data(),
                              std::min(held.size(), pipe.left[from]), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN;
    held.erase(held.begin(), held.begin() + sent);
    pipe.left[from] -= sent;
    if (pipe.left[from] == 0) ++cuts;
    return pipe.left[from] != 0;
  }

  std::uint16_t port_;
  transport::Poller poller_;
  Fd listener_;
  std::list<Pipe> pipes_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(64 * kKiB);
};

class Relayed {
 public:
  void turn_until(const std::function<bool()>& done) {
    cluster.turn_until([&] {
      to_a.turn();
      to_b.turn();
      return done();
    });
  }
  void finish(const Message& message) {
    turn_until([&] { return message.done(); });
    CHECK(message.intact());
  }
  void cut_all() {
    to_a.cut_all();
    to_b.cut_all();
  }
  std::size_t cuts() const { return to_a.cuts + to_b.cuts; }

  ScopedSetting family{"NCCL_SOCKET_FAMILY", "AF_INET"};
  ScopedSetting only_tcp{"ACCL_TRANSPORT", "tcp"};
  Cluster cluster;
  Node& a = cluster.add();
  Node& b = cluster.add();
  Relay to_a{cluster.contact(a)};
  Relay to_b{cluster.contact(b)};
};

// Each side's buffer is checked, and then overwritten, as soon as that side is done with it.
struct Reused {
  bool settle() {
    if (!is_sent && message->sent.state == Request::State::kDone) {
      std::memset(message->sent.data.data(), 0, truth.size());
      is_sent = true;
    }
    if (!is_received && message->received.state == Request::State::kDone) {
      CHECK(same(message->received.data, truth));
      std::memset(message->received.data.data(), static_cast<int>(kBlank), truth.size());
      is_received = true;
    }
    return is_sent && is_received;
  }

  Message* message;
  std::vector<std::byte> truth{message->sent.data.begin(), message->sent.data.end()};
  bool is_sent = false;
  bool is_received = false;
};

void run_with_cuts(std::uint32_t seed) {
  // Every other seed is compressed, and every other pair of them has helper threads.
  const ScopedSetting lossless("ACCL_LOSSLESS", seed % 2 == 0 ? "0" : "1");
  Relayed net;
  net.cluster.has_floats = true;
  for (Node* node : {&net.a, &net.b}) node->network.threads().limit_to(static_cast<int>(seed & 2));
  std::mt19937 random(seed);
  // Spread over all magnitudes, so that cuts fall in handshakes, headers, notes and data.
  net.to_a.allowance = net.to_b.allowance = [&] {
    const std::uint32_t bits = random() % 5 == 0 ? 5 + (random() % 5) : 10 + (random() % 11);
    return 1 + (random() % (std::size_t{1} << bits));
  };
  std::vector<Reused> messages;
  std::array<std::size_t, 2> notes{};
  const auto settle = [&] { return std::ranges::count(messages, false, &Reused::settle); };
  for (int count = 0; count < 60; ++count) {
    const bool from_a = random() % 2 == 0;
    Node& from = from_a ? net.a : net.b;
    Node& to = from_a ? net.b : net.a;
    // With one tag for all, a note that is lost, doubled or late pairs the wrong messages.
    const std::size_t bytes = random() % (std::size_t{4} << (random() % 19));
    Message& message = net.cluster.prepare(from, to, {bytes});
    messages.push_back({&message});
    to.messenger.receive(message.received);
    from.messenger.send(message.sent);
    from.messenger.send_control(to.id, kGroup, bytes_of(notes[from_a ? 1 : 0]++));
    if (random() % 16 == 0) net.cut_all();
    if (random() % 16 == 0) from.network.tune({1 + (random() % 6), random() % 2 * 64 * kKiB});
    net.turn_until([&, most = std::ptrdiff_t(random() % 12)] { return settle() <= most; });
  }
  net.turn_until([&] {
    return settle() == 0 && net.a.notes.size() >= notes[0] && net.b.notes.size() >= notes[1];
  });
  for (const Reused& one : messages) CHECK(is_blank(one.message->received.data));
  for (const Node* node : {&net.a, &net.b}) {
    CHECK(node->notes.size() == notes[node == &net.b ? 1 : 0]);
    for (std::size_t index = 0; index < node->notes.size(); ++index) {
      CHECK(same(node->notes[index], bytes_of(index)));
    }
  }
  const transport::Traffic of_a = net.a.messenger.traffic(net.b.id);
  const transport::Traffic of_b = net.b.messenger.traffic(net.a.id);
  CHECK(of_a.sent_bytes == of_b.received_bytes);
  CHECK(of_b.sent_bytes == of_a.received_bytes);
  CHECK(of_a.reconnects > 0);
  CHECK((of_a.saved_bytes != 0) == (seed % 2 != 0));
  CHECK(net.cluster.losses() == "");
}

TEST_CASE("a connection that was reset still tells where it came from") {
  const Fd listener = Fd::open("open a socket", [] { return socket(AF_INET, SOCK_STREAM, 0); });
  sockaddr_in place{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  auto* address = reinterpret_cast<sockaddr*>(&place);
  socklen_t size = sizeof place;
  REQUIRE(bind(listener.get(), address, size) == 0);
  REQUIRE(listen(listener.get(), 1) == 0);
  REQUIRE(getsockname(listener.get(), address, &size) == 0);
  Fd callee;
  {
    transport::Poller poller;
    const Socket caller(poller,
                        Fd::open("open a socket", [] { return socket(AF_INET, SOCK_STREAM, 0); }));
    REQUIRE(connect(caller.fd(), address, size) == 0);
    callee = Fd::open("accept", [&] { return accept(listener.get(), nullptr, nullptr); });
    transport::reset_on_close(caller);
  }
  char byte = 0;
  REQUIRE(recv(callee.get(), &byte, 1, 0) < 0);
  CHECK(transport::peer_address(callee.get()).text() == "127.0.0.1");
}

TEST_CASE("connections cut at random offsets lose, double and reorder nothing") {
  const char* asked = std::getenv("TEST_CUT_SEEDS");
  for (std::uint32_t seed = 0; seed < (asked != nullptr ? std::stoul(asked) : 8); ++seed) {
    CAPTURE(seed);
    const ScopedSetting encrypt("ACCL_ENCRYPT", seed % 2 == 0 ? "0" : "1");
    run_with_cuts(seed);
  }
}

TEST_CASE("data that is altered on an encrypted link is sent again") {
  const ScopedSetting encrypt("ACCL_ENCRYPT", "1");
  Relayed net;
  net.finish(net.cluster.start(net.a, net.b, {kMiB}));
  int flips = 0;
  net.to_a.on_bytes = net.to_b.on_bytes = [&](std::span<std::byte> bytes) {
    if (bytes.size() < 8 * kKiB || flips == 0) return;
    bytes[bytes.size() / 3] ^= std::byte{1};
    --flips;
  };
  for (const std::size_t bytes : {12 * kKiB, 2 * kMiB}) {
    flips = 3;
    net.finish(net.cluster.start(net.a, net.b, {bytes}));
    CHECK(flips == 0);
  }
  CHECK(net.b.messenger.traffic(net.a.id).reconnects >= 3);
  CHECK(net.cluster.losses() == "");
}

TEST_CASE("a record whose length was raised is sent again, once its sender shows that it runs") {
  const ScopedSetting encrypt("ACCL_ENCRYPT", "1");
  Relayed net;
  net.finish(net.cluster.start(net.a, net.b, {100}));
  bool is_raised = false;
  net.to_b.on_bytes = [&](std::span<std::byte> bytes) {
    if (!std::exchange(is_raised, true)) bytes[3] |= std::byte{0x20};
  };
  const Message& message = net.cluster.start(net.a, net.b, {100});
  net.turn_until([&] { return is_raised; });
  net.a.frozen = true;
  net.turn_until([end = Clock::now() + milliseconds(2300)] { return Clock::now() > end; });
  CHECK((net.to_b.connections() == 1 && net.to_a.connections() == 0));
  net.a.frozen = false;
  net.finish(message);
  CHECK(net.cluster.losses() == "");
}

TEST_CASE_FIXTURE(Relayed, "no token crosses a link that is not encrypted") {
  std::vector<std::byte> heard;
  to_a.on_bytes = to_b.on_bytes = [&](std::span<std::byte> bytes) {
    heard.insert(heard.end(), bytes.begin(), bytes.end());
  };
  const Message& message = cluster.start(a, b, {100});
  finish(message);
  CHECK(!std::ranges::search(heard, message.sent.data).empty());
  for (const Node* node : {&a, &b}) {
    CHECK(std::ranges::search(heard, bytes_of(node->network.contact().secret)).empty());
  }
}

TEST_CASE("a first connection cut anywhere in its start is replaced") {
  // Through the handshake, the greeting with its contact, and the first note.
  for (std::size_t offset = 1; offset < 730; offset += offset < 36 ? 3 : 17) {
    CAPTURE(offset);
    Relayed net;
    net.to_b.allowance = [&] { return net.cuts() == 0 ? offset : SIZE_MAX; };
    Message& message = net.cluster.prepare(net.a, net.b, {100});
    net.a.messenger.send(message.sent);
    net.turn_until([&] { return net.cuts() != 0; });
    net.b.messenger.receive(message.received);
    net.finish(message);
    CHECK(net.cluster.losses() == "");
  }
}

TEST_CASE_FIXTURE(Relayed, "a withdrawn message is not sent again, and spoils no other") {
  Message& dropped = cluster.start(a, b, {4 * kMiB});
  const Message& other = cluster.start(a, b, {.bytes = kMiB, .group = kOtherGroup});
  std::ranges::fill(dropped.sent.data, std::byte{1});
  turn_until([&] { return dropped.received.landed_bytes != 0; });
  a.messenger.drop(kGroup);
  std::ranges::fill(dropped.sent.data, std::byte{2});
  cut_all();
  finish(other);
  CHECK(std::memchr(dropped.received.data.data(), 2, 4 * kMiB) == nullptr);
  CHECK(cluster.losses() == "");
}

TEST_CASE_FIXTURE(Relayed, "last words that a middlebox has swallowed do not count as delivered") {
  finish(cluster.start(a, b, {8}));
  Message& last = cluster.prepare(a, b, {8});
  a.messenger.send(last.sent);
  a.messenger.close(kGroup, std::span(&b.id, 1));
  cluster.turn_until([&] { return a.messenger.flushed(); });  // The relays stand still.
  CHECK(!a.messenger.delivered());
  cut_all();
  turn_until([&] { return a.messenger.delivered(); });
  turn_until([&] { return b.departures.contains(a.id); });
  CHECK(b.departures[a.id] == "");
  b.messenger.receive(last.received);
  CHECK((last.done() && last.intact()));
}

TEST_CASE_FIXTURE(Relayed, "a link mends though only one of its ends can be called") {
  to_a.allowance = [] { return 1; };
  finish(cluster.start(a, b, {kMiB}));
  for (int round = 0; round < 3; ++round) {
    cut_all();
    finish(cluster.start(b, a, {100 * kKiB}));
  }
  CHECK(cluster.losses() == "");
}

TEST_CASE_FIXTURE(Relayed, "another rank on a peer's port is not taken for the peer") {
  finish(cluster.start(a, b, {8}));
  a.frozen = true;
  cut_all();
  const PeerId gone = b.id;
  const std::string port = std::to_string(b.network.contact().port);
  cluster.remove(b);
  const ScopedSetting same_port("ACCL_PORT_RANGE", (port + "-" + port).c_str());
  const Node& squatter = cluster.add();
  a.frozen = false;
  turn_until([&] { return a.departures.contains(gone); });
  CHECK(a.departures[gone].c_str() == doctest::Contains("refuses a new one"));
  CHECK(!squatter.messenger.knows(a.id));
}

TEST_CASE_FIXTURE(Relayed, "a peer that was never reached is let go once it is in no group") {
  to_b.allowance = [] { return 1; };
  a.messenger.send_control(b.id, kGroup, {});
  turn_until([&] { return cuts() > 6; });
  CHECK(!a.messenger.flushed());
  cluster.unlist(b);
  turn_until([&] { return a.messenger.flushed(); });
}

TEST_CASE_FIXTURE(Relayed, "tuning changes the connections in use, and breaks none") {
  const auto settle_at = [&](transport::TcpTuning tuning, std::size_t in_use) {
    const Message& under_way = cluster.start(a, b, {kMiB});
    turn_until([&] { return under_way.received.landed_bytes != 0; });
    a.network.tune(tuning);
    finish(under_way);
    turn_until([&] { return a.messenger.traffic(b.id).connections == in_use; });
  };
  settle_at({.connections = 6}, 6);
  settle_at({.connections = 1}, 1);
  const std::size_t open = to_b.connections();
  CHECK(open >= 6);
  settle_at({.connections = 2, .buffer_bytes = 64 * kKiB}, 2);
  turn_until([&] { return to_b.connections() == open - 4; });
  settle_at({.connections = 1000}, 32);
  CHECK(a.messenger.traffic(b.id).reconnects + b.messenger.traffic(a.id).reconnects == 0);
}

}  // namespace
}  // namespace accl::test
