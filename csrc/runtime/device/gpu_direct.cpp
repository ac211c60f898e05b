#include "runtime/device/gpu_direct.h"

#include "base/settings.h"
#include "runtime/device/peer_setup.h"

namespace accl::runtime {
namespace {

using cuda::PeerMemory;

std::byte* slots_of(const PeerMemory& memory) {
  return reinterpret_cast<std::byte*>(memory.exported().address);
}

void await_check(const PeerMemory& memory) {
  if (!await_idle([&] { return memory.is_idle(); }, std::chrono::seconds(10))) {
    fail(ErrorCode::kTimeout, "the GPU is too busy to be checked");
  }
}

}  // namespace

std::byte* GpuDirect::take(int on_device, std::size_t bytes) {
  if (on_device != device || taken + bytes > kLayout.slot_bytes) return nullptr;
  return slots_of(*memory) + std::exchange(taken, taken + bytes);
}

std::optional<GpuDirect> set_up_gpu_direct(const ExecContext& context,
                                           cuda::StreamLauncher& launcher, int device) {
  if (!flag_setting("ACCL_GPUDIRECT")) return {};
  const transport::Runner on_engine = [&](const auto& task) { context.status.engine().run(task); };
  if (!context.members.own_info().contact.no_rdma.empty()) {
    context.network.expose_gpu({}, on_engine);  // Says why not.
    return {};
  }
  GpuDirect direct{device,
                   launcher.allocate(GpuDirect::kLayout, context.members.own_info().process)};
  PeerMemory* memory = direct.memory.get();
  if (memory == nullptr) return {};
  const auto load = [memory](const std::byte* source, std::span<std::uint64_t> words) {
    await_check(*memory);
    memory->read(reinterpret_cast<std::uint64_t>(source), words);
  };
  const auto store = [memory](std::byte* target, std::span<const std::uint64_t> words) {
    memory->write({reinterpret_cast<std::uint64_t>(target), words});
    await_check(*memory);
  };
  const Fd dma_buf = memory->export_slots();
  const std::span slots(slots_of(*memory), GpuDirect::kLayout.slot_bytes);
  if (context.network.expose_gpu({slots, dma_buf.get(), store, load}, on_engine)) return direct;
  memory->quarantine();  // It may be registered all the same.
  return {};
}

}  // namespace accl::runtime
