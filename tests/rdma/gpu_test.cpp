// GPUDirect, with host memory standing in for a GPU's.

#include "guest.h"
#include "stand_in.h"

namespace accl::test {
namespace {

using doctest::Contains;

bool expose(Node& node, StandIn& gpu, int dma_buf = -1) {
  const transport::GpuMemory memory{
      .bytes = gpu.bytes(),
      .dma_buf = dma_buf,
      .store = [&](std::byte* target,
                   auto words) { gpu.copy(target, words.data(), words.size_bytes()); },
      .load = [&](const std::byte* source,
                  auto words) { gpu.copy(words.data(), source, words.size_bytes()); }};
  return node.network.expose_gpu(memory, [](const auto& task) { task(); });
}

struct TwoGpus {
  StandIn of_a{kMiB};
  StandIn of_b{kMiB};
};

// The memory outlives the ranks.
struct GpuPair : TwoGpus, WarmPair {
  // From a to b, with either end in GPU memory.
  void check_transfer(std::size_t bytes, bool from_gpu, bool to_gpu) {
    Message& message = prepare(a, b, {bytes});
    const std::span<std::byte> source = message.sent.data;
    const std::span<std::byte> target = message.received.data;
    if (from_gpu) message.sent.data = of_a.bytes().last(bytes);
    if (from_gpu) of_a.copy(message.sent.data.data(), source.data(), bytes);
    if (to_gpu) message.received.data = of_b.bytes().last(bytes);
    spy().reset_counts();
    b.messenger.receive(message.received);
    a.messenger.send(message.sent);
    turn_until([&] { return message.done(); });
    if (to_gpu) of_b.copy(target.data(), message.received.data.data(), bytes);
    CHECK(same(source, target));
    CHECK(spy().counts.written_bytes == bytes);
    CHECK(spy().counts.reads == (to_gpu ? spy().writes.size() : 0));
    CHECK(spy().counts.fences == spy().counts.reads);
  }
};

TEST_CASE_FIXTURE(GpuPair,
                  "data moves from and to GPU memory, with a flush after each write to it") {
  CHECK(!a.messenger.reaches_gpu(b.id));
  REQUIRE((expose(a, of_a) && expose(b, of_b)));
  CHECK((a.messenger.reaches_gpu(b.id) && b.messenger.reaches_gpu(a.id)));
  check_transfer(600 * kKiB, true, true);
  check_transfer(300 * kKiB, false, true);
  check_transfer(transport::kMostNoteBytes + 1, true, false);
  CHECK(spy().counts.registrations == 0);
}

TEST_CASE_FIXTURE(GpuPair, "GPU memory with no lane to carry it loses the peer") {
  REQUIRE(expose(a, of_a));
  const Log quiet;
  const Override misdirected(spy().calls_closed_port, true);
  break_data_qps();
  Message& message = prepare(a, b, {100 * kKiB});
  message.sent.data = of_a.bytes().first(100 * kKiB);
  b.messenger.receive(message.received);
  a.messenger.send(message.sent);
  turn_until([&] { return !a.departures.empty() && !b.departures.empty(); });
  CHECK(b.departures[a.id].c_str() == Contains("cannot be reached with GPUDirect"));
}

TEST_CASE_FIXTURE(GpuPair, "GPU memory that fails its check is not used, and one line says why") {
  const Log log;
  const char* why = "";
  SUBCASE("it cannot be registered") {
    const Override refused(spy().unregistrable, of_a.bytes());
    CHECK(!expose(a, of_a));
    why = "load nvidia-peermem";
  }
  SUBCASE("it loses data") {
    const Override lossy(spy().writes_too_little, true);
    CHECK(!expose(a, of_a));
    why = "arrives wrong; check the IOMMU";
  }
  CHECK(!a.messenger.reaches_gpu(b.id));
  CHECK(log.text().starts_with("ACCL warning: staging through host memory, because"));
  CHECK(log.text().c_str() == Contains(why));
  CHECK(log.text().c_str() == Contains(device().c_str()));
  CHECK(std::ranges::count(log.text(), '\n') == 1);
  deliver(a, b, {100 * kKiB});
}

TEST_CASE_FIXTURE(GpuPair, "a dma-buf that the device refuses gives way to a plain registration") {
  const Fd no_dma_buf = create_shared_memory("other", kMiB);
  REQUIRE(expose(b, of_b, no_dma_buf.get()));
  check_transfer(100 * kKiB, false, true);
}

}  // namespace
}  // namespace accl::test
