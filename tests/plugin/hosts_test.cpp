// Threads of one process in two network namespaces, which the script `on-hosts` makes.

#include <doctest/doctest.h>
#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <fstream>
#include <future>

#include "ring.h"
#include "setting.h"

namespace accl::plugin::test {
namespace {

void enter_host(int host) {
  const char* prefix = std::getenv("TEST_HOSTS_PREFIX");
  const std::string path =
      "/run/netns/" + std::string(prefix != nullptr ? prefix : "host") + std::to_string(host);
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const bool entered = setns(fd, CLONE_NEWNET) == 0;
  ::close(fd);
  if (!entered) throw std::runtime_error("cannot enter " + path);
}

template <typename Task>
auto on_host(int host, const Task& task) {
  return std::async(std::launch::async,
                    [&] {
                      enter_host(host);
                      return task();
                    })
      .get();
}

std::uint64_t bytes_sent_by_card() {
  std::ifstream table("/proc/thread-self/net/dev");
  for (std::string word; table >> word && word != "eth0:";) {
  }
  std::uint64_t bytes = 0;
  for (int column = 0; column < 9; ++column) table >> bytes;
  return bytes;
}

TEST_SUITE("hosts" * doctest::skip()) {
  TEST_CASE("each thread's comms are in its own namespace") {
    const std::array before{on_host(0, bytes_sent_by_card), on_host(1, bytes_sent_by_card)};
    run({.ranks = 4, .messages = 200, .prepare = [](int rank) {
           enter_host(rank / 2);
           return 12;
         }});
    for (const int host : {0, 1})
      CHECK(on_host(host, bytes_sent_by_card) > before[host] + (10 * kMiB));
  }

  TEST_CASE("a peer that cannot be reached is a remote error that lists its addresses") {
    const Setting timeout("ACCL_TIMEOUT", "0.3");
    Nccl nccl;
    Handle handle{};
    on_host(0, [&] { return nccl.listen(handle); });
    const std::string prefix = std::getenv("TEST_HOSTS_PREFIX");
    const std::string port = "ip -n " + prefix + "switch link set port0 ";
    // NOLINTBEGIN(bugprone-command-processor)
    REQUIRE(std::system((port + "nomaster").c_str()) == 0);
    CHECK(on_host(1, [&] {
      return fails(Result::kRemoteError, "198.18.0.1 port",
                   [&] { poll_until([&] { return nccl.connect(handle) != nullptr; }); });
    }));
    CHECK(std::system((port + "master switch").c_str()) == 0);
    // NOLINTEND(bugprone-command-processor)
  }
}

}  // namespace
}  // namespace accl::plugin::test
