// Whole communicators over RDMA, as threads and as processes.

#include <spawn.h>
#include <sys/wait.h>

#include <csignal>

#include "guest.h"
#include "thread_ranks.h"

namespace accl::test {
namespace {

using doctest::Contains;
using Values = std::vector<std::int32_t>;

constexpr int kRanks = 3;

Values values_of(int rank, std::size_t count, std::size_t first = 0) {
  Values values(count);
  for (std::size_t index = 0; index < count; ++index) {
    values[index] = static_cast<std::int32_t>((first + index) * 7 + (rank * 1000));
  }
  return values;
}

Values sum_of(std::size_t count, std::size_t first = 0) {
  Values sum = values_of(0, count, first);
  for (std::int32_t& value : sum) value = (value * kRanks) + (1000 * kRanks * (kRanks - 1) / 2);
  return sum;
}

// Each rank's `count` values from `first` on, in rank order.
Values joined(std::size_t count, std::size_t first = 0) {
  Values all;
  for (int rank = 0; rank < kRanks; ++rank) {
    std::ranges::copy(values_of(rank, count, first), std::back_inserter(all));
  }
  return all;
}

void check_collectives(Communicator& comm, std::size_t count) {
  const int rank = comm.rank();
  Values own = values_of(rank, count);
  Values own_blocks = values_of(rank, count * kRanks);
  Values one(count);
  Values all(count * kRanks);
  const Buffer in_blocks = buffer_of(own_blocks);
  const Buffer out_blocks = buffer_of(all);

  comm.all_reduce(buffer_of(own), buffer_of(one));
  CHECK((one == sum_of(count)));
  comm.all_gather(buffer_of(own), {&out_blocks, 1});
  CHECK((all == joined(count)));
  comm.reduce_scatter({&in_blocks, 1}, buffer_of(one));
  CHECK((one == sum_of(count, rank * count)));
  comm.broadcast(buffer_of(own), buffer_of(one), 1);
  CHECK((one == values_of(1, count)));
  comm.reduce(buffer_of(own), buffer_of(one), 2);
  CHECK((rank != 2 || one == sum_of(count)));
  comm.all_to_all({&in_blocks, 1}, {&out_blocks, 1});
  CHECK((all == joined(count, rank * count)));
  comm.gather(buffer_of(own), {&out_blocks, 1}, 1);
  CHECK((rank != 1 || all == joined(count)));
  comm.scatter({&in_blocks, 1}, buffer_of(one), 0);
  CHECK((one == values_of(0, count, rank * count)));
  const int previous = (rank + kRanks - 1) % kRanks;
  comm.transfer(
      std::array{Transfer{Transfer::Direction::kSend, buffer_of(own), (rank + 1) % kRanks},
                 Transfer{Transfer::Direction::kReceive, buffer_of(one), previous}});
  CHECK((one == values_of(previous, count)));
  comm.barrier();
}

TEST_CASE("every collective gives the right result") {
  const Setting only_rdma("ACCL_TRANSPORT", "rdma");
  spy().reset_counts();
  run_ranks(kRanks, [](Communicator& comm) {
    for (const std::size_t count : {0, 1, 1001, 30'001}) check_collectives(comm, count);
    Values large = values_of(comm.rank(), 700'001);
    comm.all_reduce(buffer_of(large), buffer_of(large));
    CHECK((large == sum_of(large.size())));
  });
  CHECK(spy().counts.written_bytes > 4 * 700'001 * sizeof(std::int32_t));
}

TEST_CASE("an aborted group leaves its sibling's connections sound") {
  const Setting only_rdma("ACCL_TRANSPORT", "rdma");
  run_ranks(kRanks, [](Communicator& comm) {
    std::optional<Communicator> doomed = comm.split(0, 0);
    Values ignored(1'000'000);
    const std::size_t before = spy().counts.signalled_writes;
    Work work = doomed->all_reduce(buffer_of(ignored), buffer_of(ignored), {}, {.async = true});
    while (comm.rank() == 0 && spy().counts.signalled_writes == before) std::this_thread::yield();
    if (comm.rank() == 0) doomed->abort("enough");
    CHECK_THROWS_WITH(work.wait(), Contains("enough"));
    Values values = values_of(comm.rank(), 300'000);
    comm.all_reduce(buffer_of(values), buffer_of(values));
    CHECK((values == sum_of(values.size())));
  });
}

TEST_CASE("ACCL_TRANSPORT=rdma fails start-up on every rank if one has no device") {
  const Setting only_rdma("ACCL_TRANSPORT", "rdma");
  const Setting off("NCCL_IB_DISABLE", "1");
  for (const std::string& error : try_ranks(2, [](Communicator&) {})) {
    CHECK(error.c_str() == Contains("has NCCL_IB_DISABLE=1; ACCL_TRANSPORT=rdma forbids TCP"));
  }
}

[[noreturn]] void reduce_for_ever(int rank, const std::string& job,
                                  const std::function<void()>& each) {
  Communicator comm(UniqueId::derive(job, "", 0), rank, 2, {.timeout = std::chrono::seconds(60)});
  for (Values values(500'000);; each()) comm.all_reduce(buffer_of(values), buffer_of(values));
}

TEST_CASE("the victim" * doctest::skip()) {
  reduce_for_ever(1, concat(getppid()), [] {});
}

TEST_CASE("a process that is killed mid-transfer is named") {
  const Setting only_rdma("ACCL_TRANSPORT", "rdma");
  std::array<const char*, 4> arguments{"victim", "--no-skip", "--test-case=the victim", nullptr};
  pid_t victim = 0;
  REQUIRE(posix_spawn(&victim, "/proc/self/exe", nullptr, nullptr,
                      const_cast<char**>(arguments.data()), environ) == 0);
  std::optional<std::jthread> killer;
  const auto kill_soon = [&] {
    if (killer) return;
    killer.emplace([victim] {
      std::this_thread::sleep_for(std::chrono::milliseconds(60));
      kill(victim, SIGKILL);
    });
  };
  CHECK_THROWS_WITH(reduce_for_ever(0, concat(getpid()), kill_soon),
                    Contains(concat("pid ", victim, ") has died").c_str()));
  killer.reset();
  kill(victim, SIGKILL);
  waitpid(victim, nullptr, 0);
}

}  // namespace
}  // namespace accl::test
