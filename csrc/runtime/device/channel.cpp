#include "runtime/device/channel.h"

namespace accl::runtime {
namespace {

std::size_t control_bytes_for(std::size_t most_copies) {
  constexpr std::size_t kLargestPage = 64 * kKiB;
  return round_up(cuda::SlicePipe::control_bytes(cuda::SlicePipe::list_bytes_for(most_copies)),
                  kLargestPage);
}

}  // namespace

Channel::Channel(cuda::StreamLauncher& launcher, std::size_t most_copies)
    : control_memory_(create_shared_memory("accl-channel", control_bytes_for(most_copies)),
                      control_bytes_for(most_copies)),
      control_pin_(launcher.pin(control_memory_.bytes())),
      control_{&control_memory_.at<cuda::SyncFlags>(0), control_pin_->address(),
               cuda::SlicePipe::list_bytes_for(most_copies)},
      sequence_(launcher.make_sequence(control_)),
      queue_(control_) {}

Channel::~Channel() {
  if (may_be_written) gpu_memory->quarantine();
}

std::uint64_t Channel::pin_ring(cuda::StreamLauncher& launcher) {
  if (!ring_pin_) ring_pin_ = launcher.pin(ring());
  return ring_pin_->address() - reinterpret_cast<std::uint64_t>(ring().data());
}

}  // namespace accl::runtime
