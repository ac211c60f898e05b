#include "runtime/device/channel.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kLargestPage = 64 * kKiB;

// Of one pipe.
std::size_t control_bytes_for(std::size_t most_copies) {
  return round_up(cuda::SlicePipe::control_bytes(cuda::SlicePipe::list_bytes_for(most_copies)),
                  kLargestPage / 2);
}

cuda::Pipes pipes_in(Mapping& memory, const cuda::Pin& pin, std::size_t most_copies) {
  const auto at = [&](std::size_t offset) {
    return cuda::ControlMemory{&memory.at<cuda::SyncFlags>(offset), pin.address() + offset,
                               cuda::SlicePipe::list_bytes_for(most_copies)};
  };
  return {at(0), at(control_bytes_for(most_copies))};
}

}  // namespace

Channel::Channel(cuda::StreamLauncher& launcher, std::size_t most_copies)
    : control_memory_(create_shared_memory("accl-channel", 2 * control_bytes_for(most_copies)),
                      2 * control_bytes_for(most_copies)),
      control_pin_(launcher.pin(control_memory_.bytes())),
      pipes_(pipes_in(control_memory_, *control_pin_, most_copies)),
      sequence_(launcher.make_sequence(pipes_)),
      queue_(pipes_) {}

// A neighbour's CPU may go on with a failed transfer at any time, and its stream may come to the
// kernel of a failed call at any time.
Channel::~Channel() {
  if (may_be_written || (is_pushed_to && queue_.has_lost_calls())) gpu_memory->quarantine();
}

std::uint64_t Channel::pin_ring(cuda::StreamLauncher& launcher) {
  if (!ring_pin_) ring_pin_ = launcher.pin(ring());
  return ring_pin_->address() - reinterpret_cast<std::uint64_t>(ring().data());
}

std::uint64_t Channel::pin_packets(cuda::StreamLauncher& launcher) {
  if (!packet_pin_) packet_pin_ = launcher.pin(packet_rings());
  return packet_pin_->address();
}

std::uint64_t Channel::pin_part(cuda::StreamLauncher& launcher,
                                std::shared_ptr<const Mapping> whole, std::span<std::byte> part) {
  whole_ = std::move(whole);
  return part_pins_.emplace_back(launcher.pin(part))->address();
}

std::uint64_t Channel::pin_report(cuda::StreamLauncher& launcher, std::size_t bytes) {
  if (!report_pin_) {
    bytes = round_up(bytes, kLargestPage);
    report_pin_ =
        launcher.pin(report_.emplace(create_shared_memory("accl-counts", bytes), bytes).bytes());
  }
  return report_pin_->address();
}

}  // namespace accl::runtime
