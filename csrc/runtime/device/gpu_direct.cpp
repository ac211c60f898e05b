#include "runtime/device/gpu_direct.h"

#include "base/settings.h"
#include "runtime/device/peer_setup.h"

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

bool set_up_gpu_direct(const ExecContext& context, cuda::StreamLauncher& launcher) {
  if (!flag_setting("ACCL_GPUDIRECT")) return false;
  const transport::Runner on_engine = [&](const auto& task) { context.status.engine().run(task); };
  if (!context.members.own_info().contact.no_rdma.empty()) {
    context.network.expose_gpu({}, on_engine);  // Says why not.
    return false;
  }
  PeerMemory* memory = launcher.peer_memory(context.members.own_info().process);
  if (memory == nullptr) return false;
  const auto load = [memory](const std::byte* source, std::span<std::uint64_t> words) {
    await_check(*memory);
    memory->read(reinterpret_cast<std::uint64_t>(source), words);
  };
  const auto store = [memory](std::byte* target, std::span<const std::uint64_t> words) {
    memory->write({reinterpret_cast<std::uint64_t>(target), words});
    await_check(*memory);
  };
  const Fd dma_buf = memory->export_slots();
  return context.network.expose_gpu(
      {{slots_of(*memory), PeerMemory::kSlotBytes}, dma_buf.get(), store, load}, on_engine);
}

DirectRing find_direct_ring(const ExecContext& context, cuda::StreamLauncher& launcher,
                            std::span<const Transfer> transfers) {
  const PeerMemory* memory = launcher.peer_memory(context.members.own_info().process);
  if (memory == nullptr) return {};
  DirectRing ring{slots_of(*memory)};
  context.status.engine().run([&] {
    for (const Transfer& transfer : transfers) {
      if (context.control.messenger().reaches_gpu(context.members.info(transfer.peer).worker)) {
        ring.peers.push_back(transfer.peer);
      }
    }
  });
  return ring;
}

}  // namespace accl::runtime
