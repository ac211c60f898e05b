#include "transport/rdma/gpu_check.h"

#include <algorithm>
#include <deque>

#include "transport/rdma/connector.h"
#include "transport/rdma/pull.h"

namespace accl::transport::rdma {
namespace {

constexpr std::size_t kWords = 512;
constexpr auto kTimeout = std::chrono::seconds(10);

using Pattern = std::array<std::uint64_t, kWords>;

Pattern random_pattern() {
  const std::uint64_t seed = Token::random().words[0];
  Pattern words;
  for (std::size_t index = 0; index < kWords; ++index) words[index] = hash_of(seed, index);
  return words;
}

// Both ends of a connection from one rail to itself.
class Loop {
 public:
  explicit Loop(const std::string& rail) {
    const std::vector<Port>& ports = context_.ports();
    const auto port =
        std::ranges::find(ports, rail, [](const Port& one) { return one.rail.name(); });
    if (port == ports.end()) fail(ErrorCode::kSystem, rail, " has gone down");
    const auto index = static_cast<std::uint8_t>(port - ports.begin());
    caller_.greet();
    turn_until([&] { return caller_.has_met(); });
    near_ = caller_.call({index, index}, Opening::kDataQp);
    turn_until([&] { return near_->was_ready() && (far_ = callee_.take_data_qp()) != nullptr; });
  }

  Memory& memory() { return context_.memory(); }
  Device& device() const { return near_->device(); }

  // As a data QP does it. Returns once the Delivery has arrived.
  void write(std::span<const std::byte> source, const ibv_mr& from, std::span<std::byte> target,
             const ibv_mr& to) {
    const QueuePair::Remote remote{reinterpret_cast<std::uintptr_t>(target.data()), to.rkey};
    near_->pair().write(source, from, remote);
    const bool to_gpu = memory().is_gpu(target);
    if (to_gpu) near_->flush({remote.address + source.size() - 1, remote.key});
    near_->pair().send(bytes_of(Delivery{}), to_gpu ? IBV_SEND_FENCE : 0);
    turn_until([&] { return far_->pair().peek().has_value(); });
    far_->pair().release();
  }

 private:
  Connector::SendSignal signals_to(Connector& connector) {
    return
        [this, &connector](Signal signal, std::uint32_t number, std::span<const std::byte> data) {
          mail_.emplace_back(
              [&connector, signal, number, copy = std::vector(data.begin(), data.end())] {
                connector.on_signal(signal, number, copy);
              });
        };
  }

  void turn_until(const std::function<bool()>& done) {
    const Clock::time_point deadline = Clock::now() + kTimeout;
    while (!done()) {
      if (near_ && near_->failed()) fail(ErrorCode::kSystem, near_->failure());
      if (Clock::now() > deadline)
        fail(ErrorCode::kTimeout, "a write on ", device().name(), " hangs");
      if (mail_.empty()) poller_.poll(std::chrono::milliseconds(1));
      for (const auto& deliver : std::exchange(mail_, {})) deliver();
      context_.progress();
      callee_.progress();
      if (near_) near_->progress();
      if (far_) far_->progress();
    }
  }

  Poller poller_;
  Context context_{poller_};
  std::deque<std::function<void()>> mail_;
  Connector caller_{context_, true, signals_to(callee_)};
  Connector callee_{context_, false, signals_to(caller_)};
  std::unique_ptr<Connection> near_;
  std::unique_ptr<Connection> far_;
};

}  // namespace

void check_gpu(const std::string& rail, const GpuMemory& memory) {
  Loop loop(rail);
  Device& device = loop.device();
  loop.memory().expose_gpu(device, memory.bytes, memory.dma_buf);
  // At the end, which shows that all of it is mapped.
  const std::span<std::byte> on_gpu = memory.bytes.last(sizeof(Pattern));
  const ibv_mr& gpu_region = *loop.memory().find(device, on_gpu);
  Region& slots = loop.memory().landing().region();
  const std::span<std::byte> on_host = slots.bytes().first(sizeof(Pattern));

  const Pattern inward = random_pattern();
  Pattern found{};
  std::ranges::copy(bytes_of(inward), on_host.begin());
  loop.write(on_host, slots.on(device), on_gpu, gpu_region);
  memory.load(on_gpu.data(), found);

  const Pattern outward = random_pattern();
  memory.store(on_gpu.data(), outward);
  loop.write(on_gpu, gpu_region, on_host, slots.on(device));
  if (found != inward || !std::ranges::equal(on_host, bytes_of(outward))) {
    fail(ErrorCode::kSystem, "data between the GPU and ", device.name(),
         " arrives wrong; check the IOMMU and PCIe ACS");
  }
}

}  // namespace accl::transport::rdma
