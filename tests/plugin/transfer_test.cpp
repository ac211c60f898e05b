// Messages between comms of this process.

#include <doctest/doctest.h>

#include "nccl.h"
#include "ring.h"
#include "setting.h"

namespace accl::plugin::test {
namespace {

// Polls both, as NCCL's proxies would.
void wait_for_both(Nccl& nccl, void* sent, void* received, std::size_t bytes) {
  std::array<int, 2> sizes{-1, -1};
  poll_until([&] {
    if (sent != nullptr && nccl.test(sent, &sizes[0])) sent = nullptr;
    if (received != nullptr && nccl.test(received, &sizes[1])) received = nullptr;
    return sent == nullptr && received == nullptr;
  });
  CHECK((sizes[0] == static_cast<int>(bytes) && sizes[1] == static_cast<int>(bytes)));
}

TEST_CASE("a receive gets its send's bytes and size, and the rest of its buffer is untouched") {
  for (const int version : kVersions) {
    Nccl nccl(version);
    const Nccl::Connection connection = nccl.connect_to_self();
    for (const std::size_t bytes : {0UL, 1UL, 32 * kKiB, (32 * kKiB) + 1, (300 * kKiB) + 7}) {
      CAPTURE(version);
      CAPTURE(bytes);
      Bytes data = pattern(bytes, bytes);
      Bytes got(bytes + 100);
      fill(std::span(got).last(100), 1);
      void* received = nccl.receive(connection.receiver, got);
      CHECK(!nccl.test(received));
      wait_for_both(nccl, nccl.send(connection.sender, data), received, bytes);
      CHECK(holds(std::span(got).first(bytes), bytes));
      CHECK(holds(std::span(got).last(100), 1));
      void* flushed = &got;
      check(nccl.raw.same.flush(connection.receiver, 1, nullptr, nullptr, nullptr, &flushed));
      CHECK(flushed == nullptr);
    }
  }
}

TEST_CASE("a ring of ranks, each with another version, moves seeded messages") {
  CHECK_NOTHROW(
      run({.ranks = 5, .messages = 30, .prepare = [](int rank) { return kVersions[rank]; }}));
}

TEST_CASE("a comm takes 32 requests, and says 'not yet' to more") {
  for (const int version : kVersions) {
    CAPTURE(version);
    Nccl nccl(version);
    const Nccl::Connection connection = nccl.connect_to_self();
    std::vector<Bytes> data;
    std::vector<Bytes> got(abi::kRequestsPerComm, Bytes(40 * kKiB));
    std::vector<std::pair<void*, void*>> requests;
    for (std::size_t i = 0; i < abi::kRequestsPerComm; ++i) {
      data.push_back(pattern(i % 8 == 0 ? 40 * kKiB : i, i));
      requests.emplace_back(nccl.send(connection.sender, data[i]),
                            nccl.receive(connection.receiver, got[i]));
      REQUIRE((requests[i].first != nullptr && requests[i].second != nullptr));
    }
    CHECK(nccl.send(connection.sender, data[0]) == nullptr);
    CHECK(nccl.receive(connection.receiver, got[0], false) == nullptr);
    for (std::size_t i = abi::kRequestsPerComm; i-- > 0;) {
      wait_for_both(nccl, requests[i].first, requests[i].second, data[i].size());
      CHECK(holds(std::span(got[i]).first(data[i].size()), i));
    }
  }
}

TEST_CASE("a sender runs only 4 MiB ahead of its receiver, and holds up no other comm") {
  Nccl nccl;
  const Nccl::Connection connection = nccl.connect_to_self();
  // The last of these shares a link with the first.
  Nccl::Connection other;
  for (int i = 0; i < 4; ++i) other = nccl.connect_to_self();

  Bytes data(kMiB);
  for (int i = 0; i < 4; ++i) {
    fill(data, i);
    nccl.wait(nccl.send(connection.sender, data));
  }
  fill(data, 4);
  void* held = nccl.send(connection.sender, data);
  Bytes note = pattern(100 * kKiB, 9);
  Bytes got(kMiB);
  wait_for_both(nccl, nccl.send(other.sender, note), nccl.receive(other.receiver, got),
                note.size());
  CHECK(!nccl.test(held));

  for (int i = 0; i < 5; ++i) {
    CHECK(nccl.wait(nccl.receive(connection.receiver, got)) == kMiB);
    CHECK(holds(got, i));
  }
  CHECK(nccl.wait(held) == kMiB);
}

TEST_CASE("a message that is larger than that waits for its receive") {
  Nccl nccl;
  const Nccl::Connection connection = nccl.connect_to_self();
  Bytes data = pattern((4 * kMiB) + 1, 5);
  Bytes got(data.size());
  void* sent = nccl.send(connection.sender, data);
  for (int i = 0; i < 100; ++i) REQUIRE(!nccl.test(sent));
  wait_for_both(nccl, sent, nccl.receive(connection.receiver, got), data.size());
  CHECK(holds(got, 5));
}

// More than a large message's number can count, with the sender a whole window ahead.
TEST_CASE("large messages keep their place among thousands of small ones") {
  constexpr int kMessages = 8400;
  const auto bytes_of = [](int index) { return index % 700 == 699 ? 33 * kKiB : 4; };
  Nccl nccl;
  const Nccl::Connection connection = nccl.connect_to_self();
  std::vector<Bytes> data(abi::kRequestsPerComm, Bytes(33 * kKiB));
  std::vector<void*> sends(data.size());
  Bytes got(33 * kKiB);
  void* receive = nullptr;
  int posted = 0;
  int sent = 0;
  int received = 0;
  int wrong = 0;
  poll_until([&] {
    for (; posted < std::min<int>(kMessages, sent + data.size()); ++posted) {
      const auto message = std::span(data[posted % data.size()]).first(bytes_of(posted));
      fill(message, posted);
      sends[posted % data.size()] = nccl.send(connection.sender, message);
    }
    while (sent < posted && nccl.test(sends[sent % data.size()])) ++sent;
    for (int bytes = 0; received < kMessages && (sent > received + 3500 || sent == kMessages);) {
      if (receive == nullptr) receive = nccl.receive(connection.receiver, got);
      if (!nccl.test(receive, &bytes)) break;
      wrong += bytes != static_cast<int>(bytes_of(received)) ||
               !holds(std::span(got).first(bytes), received);
      receive = nullptr;
      ++received;
    }
    return received == kMessages;
  });
  CHECK(wrong == 0);
}

TEST_CASE("connect needs no accept, and a listener takes several callers") {
  Nccl nccl;
  Handle handle{};
  void* listener = nccl.listen(handle);
  CHECK(nccl.accept(listener) == nullptr);
  for (int i = 0; i < 2; ++i) {
    void* sender = nullptr;
    poll_until([&] { return (sender = nccl.connect(handle)) != nullptr; });
    Bytes data = pattern(10, i);
    nccl.wait(nccl.send(sender, data));
  }
  for (int i = 0; i < 2; ++i) {
    Bytes got(10);
    nccl.wait(nccl.receive(nccl.accept(listener), got));
    CHECK(holds(got, i));
  }
  CHECK(nccl.accept(listener) == nullptr);
}

TEST_CASE("many comms share a few threads and connections, and all of those go with them") {
  wait_for_workers_to_end();
  const std::size_t descriptors = count_in("/proc/self/fd");
  {
    Nccl nccl;
    for (int i = 0; i < 200; ++i) nccl.connect_to_self();
    CHECK(count_workers() == 4);
    CHECK(count_in("/proc/self/fd") < descriptors + 100);
    Handle handle{};
    nccl.listen(handle);
    nccl.connect(handle);  // Left half made, as by an abort.
  }
  wait_for_workers_to_end();
  CHECK(count_in("/proc/self/fd") <= descriptors + 4);  // A transport's library may keep a few.
}

}  // namespace
}  // namespace accl::plugin::test
