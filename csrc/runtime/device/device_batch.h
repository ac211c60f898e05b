#pragma once

#include <map>
#include <memory>
#include <vector>

#include "runtime/device/mailboxes.h"
#include "runtime/device/transfer_links.h"

namespace accl::runtime {

// What a group's CUDA transfers share.
struct TransferState {
  explicit TransferState(const ShmSegment& segment) : mailboxes(segment), links(segment) {}

  // How many uncaptured batches have used each direction. A batch waits for those before it.
  std::map<Direction, std::uint64_t> enqueued;  // By callers, under the channels' mutex.
  std::map<Direction, std::uint64_t> ended;     // By the engine.

  Mailboxes mailboxes;
  // By the engine: how many of the records for each peer a message has followed.
  std::map<int, std::uint64_t> followed_records;

  // The next two are fixed once this is set.
  std::atomic<bool> is_attached{false};
  std::shared_ptr<Channel> group_channel;
  std::shared_ptr<const PeerAccess> access;  // May be null.
  TransferLinks links;                       // Until then.
};

// A batch of CUDA transfers, as it was enqueued.
struct DeviceTransfers {
  // The most that one message or copy carries. Both sides must cut alike without knowing each
  // other's batch, so it leaves two cells for each direction of a batch with every rank.
  static std::size_t piece_bytes(int ranks);

  // Whether its two sides first agree on a route. Smaller ones are as quick through host memory.
  static bool is_negotiated(const Membership& members, const Transfer& transfer);

  std::vector<Transfer> transfers;
  std::map<Direction, std::uint64_t> turns;      // Of TransferState::ended.
  std::map<Direction, std::uint64_t> mailboxes;  // Where kernels find those that it uses.
  bool is_captured = false;
  std::chrono::milliseconds timeout{};
  std::shared_ptr<TransferState> state;
  std::span<std::byte> ring;
  std::byte* direct_ring = nullptr;
};

std::unique_ptr<Operation> start_device_transfers(ExecContext& context,
                                                  std::shared_ptr<const DeviceTransfers> batch);
// The same for a batch that the mailbox kernel runs.
std::unique_ptr<Operation> follow_mailbox_kernel(ExecContext& context,
                                                 std::shared_ptr<const DeviceTransfers> batch,
                                                 cuda::KernelLog log);

}  // namespace accl::runtime
