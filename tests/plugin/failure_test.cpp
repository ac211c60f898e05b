// Peers that die, freeze, abort or disagree.

#include <doctest/doctest.h>
#include <sys/mman.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "peer_process.h"
#include "setting.h"

namespace accl::plugin::test {
namespace {

using std::chrono::milliseconds;

constexpr std::size_t kBeyondWindow = 5 * kMiB;

std::string name_of(const PeerProcess& peer) { return "pid " + std::to_string(peer.pid) + ")"; }

TEST_CASE("a killed peer is a remote error that names it, for sends and receives") {
  Bytes data(kBeyondWindow);
  for (const int version : kVersions) {
    CAPTURE(version);
    Nccl nccl(version);
    PeerProcess peer;
    const Nccl::Connection connection = peer.join(nccl);
    Bytes got(100);
    void* received = nccl.receive(connection.receiver, got);
    void* sent = nccl.send(connection.sender, data);
    peer.signal(SIGKILL);
    CHECK(fails(Result::kRemoteError, name_of(peer), [&] { nccl.wait(received); }));
    CHECK(fails(Result::kRemoteError, name_of(peer), [&] { nccl.wait(sent); }));
    CHECK(fails(Result::kRemoteError, name_of(peer),
                [&] { nccl.wait(nccl.send(connection.sender, got)); }));
  }
}

TEST_CASE("a small send to a peer that has just died is not reported as done") {
  Nccl nccl;
  PeerProcess peer;
  const Nccl::Connection connection = peer.join(nccl);
  Bytes data(100);
  peer.signal(SIGKILL);
  // The first may leave before the connection is known to be broken.
  CHECK(fails(Result::kRemoteError, name_of(peer), [&] {
    for (int sends = 0; sends < 3; ++sends) nccl.wait(nccl.send(connection.sender, data));
  }));
}

TEST_CASE("a peer that never connects is a remote error at the timeout") {
  std::this_thread::sleep_for(milliseconds(300));  // For stations with other timeouts to end.
  const Setting timeout("ACCL_TIMEOUT", "0.3");
  Nccl nccl;
  Handle handle{};
  void* listener = nccl.listen(handle);
  CHECK(fails(Result::kRemoteError, "has not connected",
              [&] { poll_until([&] { return nccl.accept(listener) != nullptr; }); }));
}

TEST_CASE("connecting to a dead peer is a remote error that says what was tried") {
  Nccl nccl;
  PeerProcess peer;
  peer.signal(SIGKILL);
  CHECK(fails(Result::kRemoteError, "Connection refused",
              [&] { poll_until([&] { return nccl.connect(peer.handle) != nullptr; }); }));
}

TEST_CASE("what a peer sent before it exited is still received") {
  Nccl nccl;
  PeerProcess peer;
  const Nccl::Connection connection = peer.join(nccl);
  peer.exit_unannounced();
  std::this_thread::sleep_for(milliseconds(200));  // For the loss to be noticed first.
  Bytes got(kMiB);
  for (std::size_t i = 0; i < PeerProcess::kLastWords.size(); ++i) {
    CHECK(nccl.wait(nccl.receive(connection.receiver, got)) == PeerProcess::kLastWords[i]);
    CHECK(holds(std::span(got).first(PeerProcess::kLastWords[i]), i));
  }
  CHECK(fails(Result::kRemoteError, name_of(peer),
              [&] { nccl.wait(nccl.receive(connection.receiver, got)); }));
}

TEST_CASE("no call waits for a frozen peer, and one that resumes does no harm") {
  Bytes data = pattern(2 * kMiB, 1);
  Bytes got(100);
  Nccl nccl;
  PeerProcess peer;
  PeerProcess stranger;
  const Nccl::Connection connection = peer.join(nccl);
  peer.signal(SIGSTOP);
  stranger.signal(SIGSTOP);
  void* sent = nccl.send(connection.sender, data);
  void* received = nccl.receive(connection.receiver, got);
  for (int i = 0; i < 200; ++i) {
    REQUIRE(!nccl.test(sent));
    REQUIRE(!nccl.test(received));
    REQUIRE(nccl.connect(stranger.handle) == nullptr);
  }
  for (int i = 0; i < 4; ++i) nccl.connect_to_self();
  nccl.close(connection.receiver);
  peer.signal(SIGCONT);
  CHECK(nccl.wait(sent) == data.size());
}

TEST_CASE("at ACCL_TIMEOUT a frozen peer is lost, but one that merely makes no call is not") {
  // Connecting must fit the timeout too, and over RDMA these tests run in an emulator.
  const std::string seconds = std::getenv("ACCL_TRANSPORT") != nullptr ? "6" : "1";
  const Setting timeout("ACCL_TIMEOUT", seconds.c_str());
  Nccl nccl;
  PeerProcess slow;
  PeerProcess frozen;
  Bytes got(100);
  void* from_slow = nccl.receive(slow.join(nccl).receiver, got);
  void* from_frozen = nccl.receive(frozen.join(nccl).receiver, got);
  frozen.signal(SIGSTOP);
  CHECK(fails(Result::kRemoteError, name_of(frozen) + " has not answered for " + seconds + " s",
              [&] { nccl.wait(from_frozen); }));
  std::this_thread::sleep_for(milliseconds(100));
  slow.exit_unannounced();
  CHECK(nccl.wait(from_slow) == 100);
}

TEST_CASE("closing a comm fails its peer's requests, but not those that were served") {
  Bytes data = pattern(kBeyondWindow, 1);
  Bytes got(kMiB);
  Nccl nccl;
  Nccl::Connection connection = nccl.connect_to_self();
  nccl.wait(nccl.send(connection.sender, std::span(data).first(100)));
  nccl.close(connection.sender);
  CHECK(nccl.wait(nccl.receive(connection.receiver, got)) == 100);
  CHECK(fails(Result::kRemoteError, "has closed the connection",
              [&] { nccl.wait(nccl.receive(connection.receiver, got)); }));

  connection = nccl.connect_to_self();
  void* sent = nccl.send(connection.sender, data);
  nccl.close(connection.receiver);
  CHECK(fails(Result::kRemoteError, "has closed the connection", [&] { nccl.wait(sent); }));
}

TEST_CASE("connecting to a listener that has closed is a remote error") {
  Nccl nccl;
  for (int i = 0; i < 4; ++i) nccl.connect_to_self();  // These keep the ports open.
  Handle handle{};
  nccl.close(nccl.listen(handle));
  CHECK(fails(Result::kRemoteError, "no longer listens",
              [&] { poll_until([&] { return nccl.connect(handle) != nullptr; }); }));
}

TEST_CASE("a send that is larger than its receive is an error with both sizes, and lands nowhere") {
  for (const std::size_t bytes : {101UL, 300 * kKiB, kBeyondWindow}) {
    for (const bool comes_first : {false, true}) {
      CAPTURE(bytes);
      CAPTURE(comes_first);
      Bytes data(bytes);
      Bytes got = pattern(200, 1);
      Nccl nccl;
      const Nccl::Connection connection = nccl.connect_to_self();
      const auto receive = [&] {
        return nccl.receive(connection.receiver, std::span(got).first(100));
      };
      void* received = comes_first ? nullptr : receive();
      void* sent = nccl.send(connection.sender, data);
      if (comes_first && bytes != kBeyondWindow) nccl.wait(sent);
      if (comes_first) received = receive();
      CHECK(fails(Result::kInvalidUsage, std::to_string(bytes) + " bytes came for a receive of 100",
                  [&] { nccl.wait(received); }));
      CHECK(holds(got, 1));
      if (bytes == kBeyondWindow)
        CHECK(fails(Result::kRemoteError, "closed", [&] { nccl.wait(sent); }));
    }
  }
}

// That is the order in which NCCL cleans up after an abort.
TEST_CASE(
    "a buffer may be unmapped in mid-transfer once it is deregistered, before its comm closes") {
  constexpr std::size_t kBytes = 16 * kMiB;
  Bytes kept(kBytes);
  for (const bool of_sender : {true, false}) {
    CAPTURE(of_sender);
    Nccl nccl;
    const Nccl::Connection connection = nccl.connect_to_self();
    void* comm = of_sender ? connection.sender : connection.receiver;
    void* memory =
        mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const std::span mapped(static_cast<std::byte*>(memory), kBytes);
    void* region = nullptr;
    check(nccl.raw.same.register_memory(comm, memory, kBytes, abi::kHostMemory, &region));
    const std::span<std::byte> from = of_sender ? mapped : kept;
    const std::span<std::byte> to = of_sender ? kept : mapped;
    from[0] = std::byte{1};
    to[0] = std::byte{0};
    void* received = nccl.receive(connection.receiver, to);
    void* sent = nccl.send(connection.sender, from);
    // However quick the first message is, the second has no match, and so is still pending.
    if (of_sender) nccl.send(connection.sender, from);
    if (!of_sender) nccl.receive(connection.receiver, to);
    poll_until([&] { return static_cast<volatile std::byte&>(to[0]) == std::byte{1}; });
    check(nccl.raw.same.deregister_memory(comm, region));
    mprotect(memory, kBytes, PROT_NONE);
    CHECK(fails(Result::kRemoteError, "has closed the connection", [&] {
      nccl.wait(of_sender ? received : sent);
      nccl.wait(of_sender ? nccl.receive(connection.receiver, to)
                          : nccl.send(connection.sender, from));
    }));
    munmap(memory, kBytes);
  }
}

TEST_CASE("a bad setting fails init, so that NCCL can fall back") {
  const Setting ports("ACCL_PORT_RANGE", "many");
  for (const int version : kVersions) {
    CHECK(fails(Result::kInvalidArgument, "ACCL_PORT_RANGE=many", [&] { Nccl{version}; }));
  }
}

TEST_CASE("a process needs four ports of ACCL_PORT_RANGE, and says so if it has fewer") {
  const Setting ports("ACCL_PORT_RANGE", "29431-29433");
  Nccl nccl;
  Handle handle{};
  CHECK(fails(Result::kSystemError, "a rank on the NCCL plugin needs 4", [&] {
    for (int i = 0; i < 4; ++i) nccl.listen(handle);
  }));
}

TEST_CASE("with no usable interface, listen says which settings to look at") {
  Nccl nccl;
  const Setting interfaces("NCCL_SOCKET_IFNAME", "=absent");
  Handle handle{};
  CHECK(fails(Result::kSystemError, "NCCL_SOCKET_IFNAME", [&] { nccl.listen(handle); }));
}

}  // namespace
}  // namespace accl::plugin::test
