// The runtime through the public API, with threads as ranks.

#include <arpa/inet.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <filesystem>
#include <locale>
#include <random>

#include "accl/info.h"
#include "runtime/comm/worker.h"
#include "thread_ranks.h"

namespace accl::test {
namespace {

using Values = std::vector<std::int32_t>;

#ifdef ACCL_SANITIZED
constexpr int kMostCount = 130'000;  // Still more than a small slot holds.
#else
constexpr int kMostCount = 400'000;
#endif

// What `rank` puts in its block number `block`.
Values block_of(int rank, int block, std::size_t count) {
  Values values(count);
  for (std::size_t i = 0; i < count; ++i) {
    values[i] = static_cast<std::int32_t>(((i * 7) + (i >> 9)) % 1000) * (rank + 1) + (block * 31);
  }
  return values;
}

Values sum_of(int size, int block, std::size_t count) {
  Values total(count);
  for (int rank = 0; rank < size; ++rank) {
    const Values values = block_of(rank, block, count);
    for (std::size_t i = 0; i < count; ++i) total[i] += values[i];
  }
  return total;
}

Values joined(int size, const std::function<Values(int)>& part) {
  Values all;
  for (int index = 0; index < size; ++index) {
    const Values values = part(index);
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

void check_every_collective(Communicator& comm, std::size_t count, int root) {
  const int rank = comm.rank();
  const int size = comm.size();
  Values mine = block_of(rank, 0, count);
  Values blocks = joined(size, [&](int block) { return block_of(rank, block, count); });
  const Values gathered = joined(size, [&](int from) { return block_of(from, 0, count); });
  Values one(count, -1);
  Values many(count * size, -1);

  one = mine;
  comm.all_reduce(buffer_of(one), buffer_of(one));
  CHECK(one == sum_of(size, 0, count));
  comm.all_gather(buffer_of(mine), std::array{buffer_of(many)});
  CHECK(many == gathered);
  comm.reduce_scatter(std::array{buffer_of(blocks)}, buffer_of(one));
  CHECK(one == sum_of(size, rank, count));
  comm.broadcast(buffer_of(mine), buffer_of(one), root);
  CHECK(one == block_of(root, 0, count));
  comm.reduce(buffer_of(mine), buffer_of(one), root, {ReduceOp::kPremulSum, 1.0});
  CHECK(one == (rank == root ? sum_of(size, 0, count) : block_of(root, 0, count)));
  comm.scatter(std::array{buffer_of(blocks)}, buffer_of(one), root);
  CHECK(one == block_of(root, rank, count));
  comm.all_to_all(std::array{buffer_of(blocks)}, std::array{buffer_of(blocks)});
  CHECK(blocks == joined(size, [&](int from) { return block_of(from, rank, count); }));
  comm.gather(buffer_of(mine), std::array{buffer_of(blocks)}, root);
  if (rank == root) CHECK(blocks == gathered);
  comm.transfer(std::array{
      Transfer{Transfer::Direction::kSend, buffer_of(mine), (rank + 1) % size},
      Transfer{Transfer::Direction::kReceive, buffer_of(one), (rank + size - 1) % size}});
  CHECK(one == block_of((rank + size - 1) % size, 0, count));
  comm.barrier();
}

void check_random_sizes(int size) {
  run_ranks(size, [&](Communicator& comm) {
    std::mt19937 random(size);
    for (const std::size_t most : {1, 4, 300, 20'000, kMostCount}) {
      const std::size_t count = (most / 2) + (random() % ((most + 1) / 2));
      check_every_collective(comm, count, static_cast<int>(random() % size));
    }
  });
}

std::ptrdiff_t count_entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

}  // namespace

TEST_CASE("every collective is right with every algorithm") {
  for (const char* algorithm : {"auto", "ring", "halving", "tree"}) {
    const ScopedSetting forced("ACCL_ALGO", algorithm);
    for (const int size : {1, 2, 3, 6}) {
      CAPTURE(algorithm);
      check_random_sizes(size);
    }
  }
}

TEST_CASE("every collective is right over TCP") {
  const ScopedSetting tcp("ACCL_TRANSPORT", "tcp");
  for (const int size : {2, 5, 10}) check_random_sizes(size);
}

TEST_CASE("groups that contend for the large slots in different orders complete") {
  run_ranks(3, [](Communicator& world) {
    constexpr std::size_t kCount = 1'000'000;
    std::vector<Communicator> groups;
    std::vector<Values> values(3, block_of(world.rank(), 0, kCount));
    for (std::size_t i = 0; i < values.size(); ++i) groups.push_back(world.split(0, 0).value());
    for (int turn = 0; turn < 3; ++turn) {
      const int index = (turn + world.rank()) % 3;
      groups[index].all_reduce(buffer_of(values[index]), buffer_of(values[index]), {},
                               {.async = true});
    }
    for (Communicator& group : groups) group.synchronize();
    for (const Values& result : values) CHECK(result == sum_of(3, 0, kCount));
  });
}

TEST_CASE("a call that all ranks reject leaves the group sound") {
  run_ranks(2, [](Communicator& comm) {
    Values values{comm.rank() + 1};
    CHECK_THROWS_WITH(comm.broadcast(buffer_of(values), buffer_of(values), 2),
                      doctest::Contains("root 2 is out of range"));
    comm.all_reduce(buffer_of(values), buffer_of(values));
    CHECK(values == Values{3});
  });
}

TEST_CASE("counts that differ are an error on every rank, with both counts") {
  const auto errors = try_ranks(4, [](Communicator& comm) {
    Values values(comm.rank() == 3 ? 409'600 : 409'598);
    comm.all_reduce(buffer_of(values), buffer_of(values));
  });
  for (const std::string& error : errors) {
    // A rank that is slow to make its call is left out of the list.
    CHECK(error.starts_with("all_reduce #1 in group \"world\": rank "));
    for (const char* part :
         {"rank 3 (host ", ") passed 409600 elements", "passed 409598 elements"}) {
      CHECK(error.find(part) != std::string::npos);
    }
  }
}

TEST_CASE("a rank that never calls is named at the timeout") {
  const auto errors = try_ranks(
      3,
      [](Communicator& comm) {
        comm.barrier();
        if (comm.rank() != 1) comm.barrier();
        while (!comm.error()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      },
      std::chrono::seconds(1));
  for (const int rank : {0, 2}) {
    CHECK(errors[rank].find("timed out after 1 s: rank 1 (host") != std::string::npos);
    CHECK(errors[rank].ends_with("did not make this call (last operation: barrier #1)"));
  }
}

TEST_CASE("a locale that groups digits does not change a setting") {
  struct InThousands : std::numpunct<char> {
    std::string do_grouping() const override { return "\3"; }
  };
  const ScopedSetting start("ACCL_POWERSGD_START", "2000");
  const std::locale usual = std::locale::global({std::locale::classic(), new InThousands});
  CHECK(setting("ACCL_POWERSGD_START") == "2000");
  std::locale::global(usual);
}

#ifndef ACCL_SANITIZED  // The sanitizers need descriptors of their own.
TEST_CASE("a caller that comes when no descriptor is left fails a busy group, once") {
  std::atomic<int> failures = 0;
  Communicator alone(
      UniqueId::create(), 0, 1,
      {.timeout = std::chrono::seconds(10), .on_failure = [&](const Error&, bool) { ++failures; }});
  Values values(1);
  const Work pending = alone.receive(buffer_of(values), 0, 0, {.async = true});
  REQUIRE_FALSE(pending.wait_for(std::chrono::milliseconds(10)));
  runtime::Worker::of_this_thread()->listen(transport::Reach::kLoopback);
  const Fd caller = Fd::open("make a socket", [] { return socket(AF_INET, SOCK_STREAM, 0); });
  const sockaddr_in listener{
      .sin_family = AF_INET,
      .sin_port = htons(runtime::Worker::of_this_thread()->info().contact.port),
      .sin_addr = {htonl(INADDR_LOOPBACK)}};

  rlimit usual{};
  getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit spent{.rlim_cur = 3, .rlim_max = usual.rlim_max};
  REQUIRE(setrlimit(RLIMIT_NOFILE, &spent) == 0);
  CHECK(connect(caller.get(), reinterpret_cast<const sockaddr*>(&listener), sizeof listener) == 0);
  CHECK_THROWS_WITH(pending.wait(), doctest::Contains("ulimit -n"));
  setrlimit(RLIMIT_NOFILE, &usual);
  CHECK(failures == 1);
}
#endif

TEST_CASE("groups give back their descriptors and threads") {
  const auto cycle = [] {
    run_ranks(3, [](Communicator& world) {
      for (int round = 0; round < 50; ++round) world.split(world.rank() % 2, 0).value().barrier();
    });
    // The rendezvous server's thread ends on its own.
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    return std::pair(count_entries("/proc/self/fd"), count_entries("/proc/self/task"));
  };
  const auto before = cycle();
  CHECK(cycle() == before);
}

}  // namespace accl::test
