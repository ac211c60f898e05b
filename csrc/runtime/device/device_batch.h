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
  std::map<Direction, std::uint64_t> known_records;  // Closed ones that the engine has counted.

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

  // These four are for the engine.
  bool has_turn(Direction direction) const {
    return state->ended[direction] >= turns.at(direction);
  }
  // Adds the peers of the directions that wait their turn, and so have posted nothing.
  std::vector<int> with_waiting_peers(const Membership& members, std::vector<int> ranks) const;
  // Once a mailbox's record has been closed at this end.
  void count_record(const ShmSegment& segment, Direction direction) const;
  // Lets the direction's next batch begin.
  void end_turn(const ShmSegment& segment, Direction direction) const;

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
