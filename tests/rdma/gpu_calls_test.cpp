// CUDA sends and receives with ACCL_GPUDIRECT, on a stand-in for the GPU.

#include "guest.h"
#include "runtime/comm/worker.h"
#include "stand_in_launcher.h"
#include "thread_ranks.h"

namespace accl::test {
namespace {

// Whole pieces, and a remainder that is sent eagerly.
constexpr std::size_t kRemainder = 1000;
constexpr std::size_t kTransferBytes = (2 * kMiB) + kRemainder;

TEST_CASE("CUDA transfers skip host memory once their link is up, on each rank whose GPU allows") {
  const Setting only_rdma("ACCL_TRANSPORT", "rdma");
  const Setting direct("ACCL_GPUDIRECT", "1");
  const std::array<StandIn, 2> slots{StandIn(runtime::GpuDirect::kLayout.slot_bytes),
                                     StandIn(runtime::GpuDirect::kLayout.slot_bytes)};
  int refused_rank = -1;
  SUBCASE("both") {}
  SUBCASE("one") { refused_rank = 1; }
  const Override refused(spy().unregistrable,
                         refused_rank < 0 ? std::span<std::byte>() : slots[1].bytes());
  const Log log;

  run_ranks(2, [&](Communicator& comm) {
    const int peer = 1 - comm.rank();
    const auto worker = runtime::Worker::of_this_thread();
    auto owned = std::make_unique<StandInLauncher>(slots[comm.rank()]);
    StandInLauncher& launcher = *owned;
    worker->channels().launcher = std::move(owned);
    const auto bytes_staged_by_swap = [&](std::size_t bytes) {
      std::vector<std::byte> own(bytes);
      std::vector<std::byte> got(bytes);
      std::vector<std::byte> expected(bytes);
      fill(own, bytes + comm.rank());
      fill(expected, bytes + peer);
      const auto on_gpu = [&](auto& data) {
        return Buffer{data.data(), bytes, DataType::kUInt8, 0};
      };
      comm.transfer(std::array{Transfer{Transfer::Direction::kSend, on_gpu(own), peer},
                               Transfer{Transfer::Direction::kReceive, on_gpu(got), peer}});
      comm.synchronize();
      CHECK(same(got, expected));
      return std::exchange(launcher.bytes_through_host, 0) / 2;
    };
    CHECK(bytes_staged_by_swap(8) == 8);
    CHECK(bytes_staged_by_swap(kTransferBytes) ==
          (comm.rank() == refused_rank ? kTransferBytes : kRemainder));
  });
  CHECK(std::ranges::count(log.text(), '\n') <= (refused_rank < 0 ? 0 : 1));
}

}  // namespace
}  // namespace accl::test
