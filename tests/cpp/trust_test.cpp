// The proof of the key, and TLS, against someone who can read and change every byte.

#include <doctest/doctest.h>

#include <cerrno>
#include <random>
#include <set>

#include "thread_ranks.h"
#include "transport/socket/acceptor.h"
#include "transport/socket/dialer.h"
#include "transport/socket/tls.h"
#include "wiretap.h"

namespace accl::test {
namespace {

using transport::Trust;

constexpr const char* kSecret = "a secret that is long enough";
constexpr Token kCallees{{0x1122334455667788, 0x99aabbccddeeff00}};
constexpr Token kCallers{{0x0102030405060708, 0x090a0b0c0d0e0f10}};
constexpr auto kCaller = Wiretap::kCaller;
constexpr auto kCallee = Wiretap::kCallee;

Trust trust_with(const char* secret, const char* mode = "auto") {
  const ScopedSetting one("ACCL_SECRET", *secret != 0 ? secret : nullptr);
  const ScopedSetting other("ACCL_ENCRYPT", mode);
  return Trust::from_settings();
}

Wiretap tap_between(const Trust& caller, const Trust& callee) {
  return {{.token = kCallees, .sender = 7, .purpose = 9, .own_token = kCallers, .trust = caller},
          {kCallees, callee}};
}

bool holds(const std::string& text, std::span<const std::byte> bytes) {
  return text.find({reinterpret_cast<const char*>(bytes.data()), bytes.size()}) !=
         std::string::npos;
}

std::string noise(std::size_t size) {
  std::mt19937 random(size);
  std::string text(size, 0);
  for (char& byte : text) byte = static_cast<char>(random());
  return text;
}

struct Delivery {
  std::string text;
  int error = EAGAIN;
};

// From the caller to the callee, which reads `step` bytes at a time until a read is short.
Delivery carry(Wiretap& tap, std::string text, std::size_t step = 5000) {
  Delivery got;
  std::string buffer(step, 0);
  for (bool moved = true; moved && got.error == EAGAIN;) {
    const iovec part{text.data(), text.size()};
    text.erase(0, std::max<ssize_t>(tap.sockets[kCaller]->send({&part, 1}), 0));
    moved = tap.relay();
    const std::array<iovec, 2> parts{{{buffer.data(), 1}, {buffer.data() + 1, step - 1}}};
    for (ssize_t count = std::ssize(buffer); count == std::ssize(buffer);) {
      count = tap.sockets[kCallee]->receive(parts);
      if (count <= 0) got.error = count == 0 ? 0 : errno;
      got.text.append(buffer, 0, std::max<ssize_t>(count, 0));
    }
  }
  return got;
}

TEST_CASE("only addresses that the Internet does not route count as private") {
  for (const char* text :
       {"10.0.0.1", "127.0.0.1", "172.16.0.0", "172.31.255.255", "192.168.9.9", "169.254.0.7",
        "198.18.0.1", "198.19.255.1", "::1", "fd12::1", "fe80::1"}) {
    CAPTURE(text);
    const transport::Address address = transport::resolve(text).front();
    CHECK(!Trust().encrypts_to(address));
    CHECK(trust_with(kSecret).encrypts_to(address));
    CHECK(trust_with("", "1").encrypts_to(address));
  }
  for (const char* text : {"11.0.0.1", "172.15.255.255", "172.32.0.0", "192.169.0.1", "198.17.0.1",
                           "198.20.0.1", "100.64.0.1", "203.0.113.5", "2001:db8::1", "fe00::1"}) {
    CAPTURE(text);
    const transport::Address address = transport::resolve(text).front();
    CHECK(Trust().encrypts_to(address));
    CHECK(!trust_with(kSecret, "0").encrypts_to(address));
  }
}

TEST_CASE("a connection is encrypted if either end wishes it, and no key crosses the wire") {
  const std::string text = noise(100);
  for (const std::string_view callers : {"0", "1"}) {
    for (const std::string_view callees : {"0", "1"}) {
      CAPTURE(concat(callers, callees));
      Wiretap tap = tap_between(trust_with(kSecret, concat(callers).c_str()),
                                trust_with(kSecret, concat(callees).c_str()));
      tap.run();
      REQUIRE((tap.sockets[kCaller] && tap.sockets[kCallee]));
      CHECK((tap.accepted.hello.sender == 7 && tap.accepted.hello.purpose == 9));
      CHECK((tap.accepted.hello.token == kCallees && tap.accepted.callers_token == kCallers));
      const bool is_wished = callers == "1" || callees == "1";
      for (const auto& socket : tap.sockets) CHECK(socket->is_encrypted() == is_wished);
      CHECK(carry(tap, text).text == text);
      const std::string heard = tap.heard[kCaller] + tap.heard[kCallee];
      CHECK((heard.find(text) == std::string::npos) == is_wished);
      CHECK(heard.find(kSecret) == std::string::npos);
      for (const Token& token : {kCallees, kCallers}) {
        for (const std::uint64_t word : token.words) CHECK(!holds(heard, bytes_of(word)));
      }
    }
  }
}

TEST_CASE("a caller with the right token and the wrong secret is told so") {
  for (const auto& [callers, callees] :
       {std::pair{"another secret", kSecret}, {"", kSecret}, {kSecret, ""}}) {
    Wiretap tap = tap_between(trust_with(callers), trust_with(callees));
    tap.run();
    CHECK((!tap.sockets[kCaller] && !tap.sockets[kCallee]));
    CHECK(tap.errors[kCaller].c_str() == doctest::Contains("the same ACCL_SECRET"));
  }
}

TEST_CASE("a recording of either side gets nobody in") {
  for (const Trust& trust : {Trust(), trust_with(kSecret)}) {
    Wiretap real = tap_between(trust, trust);
    real.run();
    REQUIRE(real.sockets[kCallee]);
    for (const auto& [played, victim] : {std::pair{kCaller, kCallee}, {kCallee, kCaller}}) {
      Wiretap tap = tap_between(trust, trust);
      tap.is_cut_off = {true, true};
      tap.tell(victim, real.heard[played]);
      tap.run();
      CHECK(!tap.sockets[victim]);
      CHECK(tap.errors[victim].c_str() == doctest::Contains("did not prove the key"));
    }
  }
}

TEST_CASE("no change to a byte of the handshake alters its outcome, except to stop it") {
  // Only the callee wishes for encryption, so that is what there is to take away.
  const Trust relaxed = trust_with(kSecret, "0");
  const Trust strict = trust_with(kSecret, "1");
  Wiretap real = tap_between(relaxed, strict);
  real.run();
  for (const Wiretap::Side side : {kCaller, kCallee}) {
    std::size_t ignored = 0;
    for (std::size_t place = 0; place < real.heard[side].size(); place += place < 40 ? 1 : 5) {
      CAPTURE(place);
      Wiretap tap = tap_between(relaxed, strict);
      tap.alter = [&](Wiretap::Side from, std::size_t at, char& byte) {
        if (from == side && at == place) byte ^= 1;
      };
      tap.run();
      for (const auto& socket : tap.sockets) CHECK((!socket || socket->is_encrypted()));
      if (!tap.sockets[kCallee]) continue;
      CHECK(place >= (side == kCaller ? sizeof(transport::Hello) : 1));
      CHECK(tap.accepted.callers_token == kCallers);
      ++ignored;
    }
    CHECK(ignored <= 4);  // TLS 1.3 takes no notice of the version in a clear record's header.
  }
}

TEST_CASE("altered, dropped or repeated data is an error, and none of it is returned") {
  const Trust trust = trust_with(kSecret);
  const std::string text = noise(40 * kKiB);
  Wiretap tap = tap_between(trust, trust);
  tap.run();
  const std::size_t start = tap.heard[kCaller].size();
  std::size_t sound = 0;
  const auto flip_at = [&](std::size_t place) {
    tap.alter = [=](Wiretap::Side, std::size_t at, char& byte) { byte ^= at == start + place; };
  };
  SUBCASE("a header") { flip_at(0); }
  SUBCASE("a length") { flip_at(4); }
  SUBCASE("the first record") { flip_at(100); }
  SUBCASE("the last record") {
    flip_at(39 * kKiB);
    sound = 32 * kKiB;
  }
  SUBCASE("dropped") {
    tap.is_cut_off[kCaller] = true;
    carry(tap, "lost");
    tap.is_cut_off[kCaller] = false;
  }
  SUBCASE("repeated") {
    CHECK(carry(tap, "once").text == "once");
    tap.tell(kCallee, tap.heard[kCaller].substr(start));
  }
  const Delivery got = carry(tap, text);
  CHECK(got.error == EBADMSG);
  CHECK((got.text.size() <= sound && text.starts_with(got.text)));
  CHECK(carry(tap, text).error == EBADMSG);
}

TEST_CASE("an encrypted stream keeps its bytes through full buffers and reads of any size") {
  const Trust trust = trust_with(kSecret);
  Wiretap tap = tap_between(trust, trust);
  tap.run();
  for (const std::size_t step : {7UL, 16 * kKiB, (16 * kKiB) + 1, kMiB}) {
    const std::string text = noise(step == 7 ? 20000 : kMiB + step);
    const Delivery got = carry(tap, text, step);
    CHECK((got.text == text && got.error == EAGAIN));
    CHECK(tap.sockets[kCaller]->held() == 0);
  }
  // The end of the stream shows even behind half a record.
  tap.tell(kCallee, std::string_view("\x17\x03\x03\x01\x00zz", 7));
  tap.relay();
  tap.hang_up_on(kCallee);
  char byte = 0;
  const iovec part{&byte, 1};
  CHECK(tap.sockets[kCallee]->receive({&part, 1}) == 0);
}

TEST_CASE("a long stream goes on under new keys") {
  using transport::Tls;
  std::array<int, 2> ends{};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  const std::array fds{Fd::try_open([&] { return ends[0]; }),
                       Fd::try_open([&] { return ends[1]; })};
  Tls caller(ends[0], Tls::Role::kCaller, {}, true, 3);
  Tls callee(ends[1], Tls::Role::kCallee, {}, true);
  for (Tls* end : {&caller, &callee, &caller, &callee}) {
    end->shake_hands();
    end->send({});
  }
  callee.read_ahead();
  std::multiset<ssize_t> sizes;
  for (int number = 0; number < 10; ++number) {
    int got = -1;
    const iovec out{&number, sizeof number};
    const iovec in{&got, sizeof got};
    REQUIRE(caller.send({&out, 1}) == sizeof number);
    std::array<char, 256> wire{};
    sizes.insert(recv(ends[1], wire.data(), wire.size(), MSG_PEEK));
    REQUIRE(callee.receive({&in, 1}) == sizeof got);
    CHECK(got == number);
  }
  CHECK(sizes.count(*sizes.rbegin()) == 3);  // Those that came behind a KeyUpdate.
}

TEST_CASE("a listener with another secret ends only its own route") {
  using namespace transport;
  Poller poller;
  const Trust other = trust_with(kSecret);
  Acceptor stranger(poller, {[&](const Claim&) { return Key{kCallees, other}; }});
  Acceptor real(poller, {[](const Claim&) { return Key{kCallees}; }});
  std::vector<Route> routes;
  for (Acceptor* acceptor : {&stranger, &real}) {
    const std::vector<Address> loopback = resolve("127.0.0.1");
    TcpListener listener = listen_on_tcp(loopback, 0);
    acceptor->guard(std::move(listener.fds.front()));
    routes.push_back({.to = loopback.front(), .port = listener.port});
  }
  const auto connects = [&] {
    Dialer dialer(poller, routes, 0, {.token = kCallees});
    for (const auto end = Clock::now() + std::chrono::seconds(20); Clock::now() < end;) {
      poller.poll(std::chrono::milliseconds(1));
      stranger.admit();
      real.admit();
      if (dialer.progress()) return true;
    }
    return false;
  };
  CHECK(connects());
  routes.pop_back();
  CHECK_THROWS_WITH(connects(), doctest::Contains("the same ACCL_SECRET"));
}

TEST_CASE("a flood of one recorded call holds few descriptors, and keeps no real caller out") {
  using namespace transport;
  Wiretap recorded = tap_between({}, {});
  recorded.is_cut_off[kCallee] = true;
  recorded.run();
  Poller poller;
  Acceptor acceptor(poller, {[](const Claim&) { return Key{kCallees}; }});
  const std::vector<Route> routes{{resolve("127.0.0.1").front()}};
  TcpListener listener = listen_on_tcp({&routes[0].to, 1}, 0);
  acceptor.guard(std::move(listener.fds.front()));
  std::list<Socket> copies;
  for (int count = 0; count < 60; ++count) {
    Socket& copy = copies.emplace_back(poller, connect_on_tcp(routes[0], listener.port));
    while (send_some(copy, std::as_bytes(std::span(recorded.heard[kCaller]))) == 0) poller.poll({});
    while (!copy.readable) {
      poller.poll({});
      REQUIRE(!acceptor.admit());
    }
  }
  Dialer dialer(poller, routes, listener.port, {.token = kCallees, .sender = 8});
  std::unique_ptr<Socket> socket;
  std::optional<Accepted> accepted;
  while (!(accepted = acceptor.admit())) {
    poller.poll(std::chrono::milliseconds(1));
    if (!socket) socket = dialer.progress();
  }
  CHECK((accepted->hello.sender == 8 && !accepted->is_translated));
  CHECK(std::ranges::count(copies, false, &Socket::hung_up) == 16);
}

}  // namespace
}  // namespace accl::test
