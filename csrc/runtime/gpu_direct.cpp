#include "runtime/gpu_direct.h"

#include "base/settings.h"
#include "runtime/endpoint.h"
#include "runtime/group.h"
#include "runtime/peer_setup.h"

namespace accl::runtime {
namespace {

using cuda::PeerMemory;

static_assert(PeerMemory::kSlotBytes >= transport::Arena::kDeviceRingBytes);

std::byte* slots_of(const PeerMemory& memory) {
  return reinterpret_cast<std::byte*>(memory.exported().address);
}

void await_check(const PeerMemory& memory) {
  if (!await_idle([&] { return memory.is_idle(); }, std::chrono::seconds(10))) {
    fail(ErrorCode::kTimeout, "the GPU is too busy to be checked");
  }
}

}  // namespace

void set_up_gpu_direct(Endpoint& endpoint, cuda::Feeder& feeder) {
  if (!flag_setting("ACCL_GPUDIRECT")) return;
  const transport::Runner as_driver = [&](const auto& task) { endpoint.run(task); };
  if (!endpoint.card().contact.no_rdma.empty()) {
    endpoint.network().expose_gpu({}, as_driver);  // Says why not.
    return;
  }
  PeerMemory* memory = feeder.peer_memory(endpoint.card().process);
  if (memory == nullptr) return;
  const auto load = [memory](const std::byte* source, std::span<std::uint64_t> words) {
    await_check(*memory);
    memory->read(reinterpret_cast<std::uint64_t>(source), words);
  };
  const auto store = [memory](std::byte* target, std::span<const std::uint64_t> words) {
    memory->write({reinterpret_cast<std::uint64_t>(target), words});
    await_check(*memory);
  };
  const Fd dma_buf = memory->export_slots();
  endpoint.feeding().has_gpu_direct = endpoint.network().expose_gpu(
      {{slots_of(*memory), PeerMemory::kSlotBytes}, dma_buf.get(), store, load}, as_driver);
}

DirectRing find_direct_ring(Group& group, cuda::Feeder& feeder,
                            std::span<const Transfer> transfers) {
  Endpoint& endpoint = group.endpoint();
  if (!endpoint.feeding().has_gpu_direct) return {};
  const PeerMemory* memory = feeder.peer_memory(endpoint.card().process);
  if (memory == nullptr) return {};
  DirectRing ring{slots_of(*memory)};
  endpoint.run([&] {
    for (const Transfer& transfer : transfers) {
      if (endpoint.messenger().reaches_gpu(group.card(transfer.peer).endpoint)) {
        ring.peers.push_back(transfer.peer);
      }
    }
  });
  return ring;
}

}  // namespace accl::runtime
