// The part of DeviceCalls that enqueues sends and receives.

#include <utility>

#include "runtime/device/device_calls.h"

namespace accl::runtime {

// Only one channel can order replays with other calls, so while a graph holds a transfer of the
// group, all of the group's take that one. The CPU may still be following replays when their graph
// has gone.
std::shared_ptr<Channel> DeviceCalls::channel_for(const DeviceTransfers& batch, int device,
                                                  cuda::StreamLauncher& launcher, void* stream) {
  if (batch.is_captured && !graph_channel_) {
    graph_channel_ = channels_.for_transfers(context_, device, {}, true);
    graph_channel_->is_reserved = true;
  }
  if (graph_channel_ && (batch.is_captured || graph_channel_->queue().has_captured()))
    return graph_channel_;
  constexpr std::size_t kLeastCells = 4;
  const std::size_t wanted =
      batch.turns.size() * kLeastCells * DeviceTransfers::piece_bytes(members_.size());
  return channels_.for_transfers(context_, device, launcher.id_of(stream),
                                 wanted > ChannelSet::ring_bytes(false));
}

Work DeviceCalls::run(std::vector<Transfer> transfers, std::chrono::milliseconds timeout,
                      void* stream) {
  const int device = transfers.front().buffer.device;
  return channels_.with_gpu(device, [&](cuda::StreamLauncher& launcher) {
    flush(launcher, device);
    const auto batch = std::make_shared<DeviceTransfers>(
        DeviceTransfers{.transfers = std::move(transfers),
                        .is_captured = launcher.is_capturing(stream),
                        .timeout = timeout,
                        .state = transfers_});
    Mailboxes& mailboxes = transfers_->mailboxes;
    std::size_t bytes = 0;
    for (const Transfer& transfer : batch->transfers) {
      const Direction direction(transfer.peer, sends(transfer));
      batch->turns[direction] = transfers_->enqueued[direction];
      bytes += transfer.buffer.bytes();
      if (mailboxes.carry(transfer))
        batch->mailboxes[direction] = mailboxes.pin(channels_, direction);
      if (!transfers_->is_attached && DeviceTransfers::is_negotiated(members_, transfer))
        transfers_->links.prepare(channels_, placement_, device, transfer.peer, sends(transfer));
    }
    const std::shared_ptr<Channel> channel = channel_for(*batch, device, launcher, stream);
    batch->ring = channel->ring();
    if (channel->last_stream.first == device) batch->direct_ring = channel->direct_ring;
    cuda::Program program{.captured = batch->is_captured, .timeout = timeout};
    DeviceJob job;
    if (mailboxes.fit_one_kernel(batch->transfers, batch->turns.size())) {
      program.mailbox =
          &mailboxes.arguments_for(batch->transfers, batch->turns, *channel, batch->is_captured);
      job.start = [&context = context_, batch, log = cuda::KernelLog(channel->flags())](
                      std::size_t /*part*/) { return follow_mailbox_kernel(context, batch, log); };
    } else {
      const bool is_on_nvlink =
          kernels_ ? !kernels_->access().is_on_pcie : transfers_->links.has_nvlink();
      const unsigned wanted = is_on_nvlink && channels_.is_early(*channel) ? cuda::kMostStageBlocks
                                                                           : kPcieStageBlocks / 2;
      program.slices = cuda::kStop;
      program.ring_shift = channel->pin_ring(launcher);
      program.stage_blocks = stage_blocks_for(bytes, wanted);
      job.start = [&context = context_, batch](std::size_t /*part*/) {
        return start_device_transfers(context, batch);
      };
    }
    for (const auto& [direction, turn] : batch->turns) {
      if (!batch->is_captured) transfers_->enqueued[direction] = turn + 1;
    }
    return enqueue(channel, stream, program, std::move(job));
  });
}

}  // namespace accl::runtime
