// Connections that are reset.

#include <doctest/doctest.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <random>

#include "nccl.h"

namespace accl::plugin::test {
namespace {

// Resets each of this process's connections with a chance of one half, and returns how many.
int reset_some_connections(std::mt19937& random) {
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    // A copy, since a worker may close the descriptor and reuse its number. This test plays the
    // network, so it goes round ThreadSanitizer, which takes that for a race.
    const auto fd = static_cast<int>(syscall(SYS_dup, std::stoi(entry.path().filename())));
    tcp_info info{};
    socklen_t size = sizeof info;
    const sockaddr nowhere{.sa_family = AF_UNSPEC};
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
        info.tcpi_state == TCP_ESTABLISHED && random() % 2 == 0) {
      count += connect(fd, &nowhere, sizeof nowhere) == 0 ? 1 : 0;
    }
    syscall(SYS_close, fd);
  }
  return count;
}

TEST_CASE("connections that are reset at random moments spoil no message") {
  constexpr std::size_t kInFlight = 4;
  std::mt19937 random(1);
  Nccl nccl;
  const Nccl::Connection connection = nccl.connect_to_self();
  std::vector<Bytes> data(kInFlight, Bytes(kMiB));
  std::vector<Bytes> got = data;
  int resets = 0;
  for (std::size_t round = 0; round < 12 || (resets < 20 && round < 500); ++round) {
    std::vector<void*> pending;
    std::array<std::size_t, kInFlight> sizes{};
    for (std::size_t i = 0; i < kInFlight; ++i) {
      sizes[i] = random() % (kMiB >> (random() % 3 * 5));
      fill(std::span(data[i]).first(sizes[i]), (round * kInFlight) + i);
      pending.push_back(nccl.receive(connection.receiver, got[i]));
      pending.push_back(nccl.send(connection.sender, std::span(data[i]).first(sizes[i])));
    }
    poll_until([&, polls = random() % 8]() mutable {
      if (polls-- == 0) resets += reset_some_connections(random);
      std::erase_if(pending, [&](void* request) { return nccl.test(request); });
      return pending.empty();
    });
    for (std::size_t i = 0; i < kInFlight; ++i) {
      CHECK(holds(std::span(got[i]).first(sizes[i]), (round * kInFlight) + i));
    }
  }
  CHECK(resets >= 20);
}

}  // namespace
}  // namespace accl::plugin::test
