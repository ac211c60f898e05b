#include "runtime/device/mailboxes.h"

#include <algorithm>

#include "runtime/exec/label.h"

namespace accl::runtime {
namespace {

using cuda::load_flag;
using cuda::store_flag;

std::uint64_t signature_of(const Membership& members, const Transfer& transfer) {
  const transport::Label label = label_of(transfer);
  return hash_of(members.id(), label[0], label[1], transfer.buffer.bytes());
}

}  // namespace

MailboxView::MailboxView(const ShmSegment& segment, Direction direction)
    : members_(segment.members()),
      mailbox_(segment.mailbox(direction.first, direction.second)),
      sends_(direction.second),
      own_(sends_ ? mailbox_.sender : mailbox_.receiver) {}

std::uint64_t MailboxView::turn() const { return load_flag(own_.turn); }
std::uint64_t MailboxView::records() const { return load_flag(own_.progress.records); }
std::uint64_t MailboxView::read_records() const {
  return load_flag(mailbox_.receiver.progress.records);
}
void MailboxView::set_turn(std::uint64_t turn) const { store_flag(own_.turn, turn); }

std::optional<cuda::MailRecord> MailboxView::next(const cuda::MailRecord* open,
                                                  std::size_t bytes) const {
  const auto record =
      cuda::MailRecord::at(open != nullptr ? open->end : load_flag(own_.progress.position), bytes);
  if (sends_ && !record.fits(load_flag(mailbox_.receiver.progress.position))) return {};
  return record;
}

std::uint64_t& MailboxView::stamp_of(const cuda::MailRecord& record) const {
  return *reinterpret_cast<std::uint64_t*>(reinterpret_cast<std::byte*>(&mailbox_) + record.offset);
}

bool MailboxView::holds(const cuda::MailRecord& record, const Transfer& transfer) const {
  return load_flag(stamp_of(record)) == record.stamp(signature_of(members_, transfer));
}

void MailboxView::close(const cuda::MailRecord& record, const Transfer& transfer) const {
  if (sends_) store_flag(stamp_of(record), record.stamp(signature_of(members_, transfer)));
  store_flag(own_.progress.position, record.end);
  store_flag(own_.progress.records, records() + 1);
}

bool Mailboxes::carry(const Transfer& transfer) const {
  return transfer.buffer.bytes() <= cuda::kMostMailBytes && segment_.has_mailbox(transfer.peer);
}

std::uint64_t Mailboxes::pin(ChannelSet& channels, Direction direction) {
  std::uint64_t& address = pinned_[direction].address;
  if (address != 0) return address;
  if (!owner_) {
    owner_ = channels.add_for_group(0);
    owner_->has_calls = false;
  }
  auto* start = reinterpret_cast<std::byte*>(&segment_.mailbox(direction.first, direction.second));
  return address =
             owner_->pin_part(*channels.launcher, segment_.mapping(), {start, cuda::kMailboxBytes});
}

bool Mailboxes::fit_one_kernel(std::span<const Transfer> transfers, std::size_t directions) const {
  // More is quicker on the stage kernel's several blocks.
  constexpr std::size_t kMostBytes = 2 * cuda::kMostMailBytes;
  if (directions > cuda::kMostMailboxFlows || transfers.size() > cuda::kMostMailboxTransfers)
    return false;
  std::size_t bytes = 0;
  for (const Transfer& transfer : transfers) {
    if (!carry(transfer)) return false;
    bytes += transfer.buffer.bytes();
  }
  return bytes <= kMostBytes;
}

cuda::MailboxArguments& Mailboxes::arguments_for(std::span<const Transfer> transfers,
                                                 const std::map<Direction, std::uint64_t>& turns,
                                                 const Channel& channel, bool is_captured) {
  constexpr std::size_t kBytesPerWarp = 1024;
  arguments_.state = channel.flags_address() + offsetof(cuda::SyncFlags, kernel_state);
  arguments_.flow_count = 0;
  std::uint8_t count = 0;
  std::size_t longest = 1;
  for (const auto& [direction, turn] : turns) {
    Pinned& pinned = pinned_.at(direction);
    // A channel runs its kernels in order, but a stream may get ahead of the CPU's end of a batch.
    const bool has_turn = (!is_captured && pinned.last_kernel == std::pair(&channel, turn)) ||
                          MailboxView(segment_, direction).turn() >= turn;
    if (!is_captured) pinned.last_kernel = {&channel, turn + 1};
    cuda::MailboxFlow& flow = arguments_.flows[arguments_.flow_count++];
    flow = {.mailbox = pinned.address,
            .awaited_turn = has_turn ? 0 : turn,
            .first = count,
            .sends = direction.second};
    for (const Transfer& transfer : transfers) {
      if (Direction(transfer.peer, sends(transfer)) != direction) continue;
      arguments_.transfers[count++] = {reinterpret_cast<std::uint64_t>(transfer.buffer.data),
                                       transfer.buffer.bytes(),
                                       signature_of(segment_.members(), transfer)};
      longest = std::max(longest, transfer.buffer.bytes());
    }
    flow.end = count;
  }
  const std::size_t most_warps = ((cuda::kMailboxThreads / cuda::kWarp) - 1) / turns.size();
  arguments_.flow_threads = cuda::kWarp * std::min(divide_up(longest, kBytesPerWarp), most_warps);
  return arguments_;
}

}  // namespace accl::runtime
