#pragma once

#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "cuda/kernels/mailbox_kernel.h"
#include "runtime/device/channel_set.h"

namespace accl::runtime {

// One peer, and whether it is sent to.
using Direction = std::pair<int, bool>;

// The CPU's view of one end of a mailbox (cuda/kernels/mailbox_kernel.h).
class MailboxView {
 public:
  MailboxView(const ShmSegment& segment, Direction direction);

  std::uint64_t turn() const;
  void set_turn(std::uint64_t turn) const;
  std::uint64_t records() const;       // That have been closed.
  std::uint64_t read_records() const;  // By the receiver, whichever end this is.

  // The rest is for a batch that the CPU runs, in its turn.

  // The record that follows the last that was closed, or else `open`. None while a sender has no
  // room for it.
  std::optional<cuda::MailRecord> next(const cuda::MailRecord* open, std::size_t bytes) const;
  // Whether the sender has closed it.
  bool holds(const cuda::MailRecord& record, const Transfer& transfer) const;
  // Once its data has been copied.
  void close(const cuda::MailRecord& record, const Transfer& transfer) const;

 private:
  std::uint64_t& stamp_of(const cuda::MailRecord& record) const;

  const Membership& members_;
  cuda::Mailbox& mailbox_;
  bool sends_;
  cuda::MailboxEnd& own_;
};

// Pins a group's mailboxes, and writes the mailbox kernel's arguments. For callers' threads, in
// ChannelSet::with_gpu.
class Mailboxes {
 public:
  explicit Mailboxes(const ShmSegment& segment) : segment_(segment) {}

  // Both sides of a transfer that is sound give the same answer.
  bool carry(const Transfer& transfer) const;
  // Returns where kernels find it.
  std::uint64_t pin(ChannelSet& channels, Direction direction);

  // Whether one kernel can run the whole batch.
  bool fit_one_kernel(std::span<const Transfer> transfers, std::size_t directions) const;
  // For such a batch, whose mailboxes are pinned. They are good until the next call.
  cuda::MailboxArguments& arguments_for(std::span<const Transfer> transfers,
                                        const std::map<Direction, std::uint64_t>& turns,
                                        const Channel& channel, bool is_captured);

 private:
  struct Pinned {
    std::uint64_t address = 0;
    // The last uncaptured kernel's channel, and the turn that it leaves.
    std::pair<const Channel*, std::uint64_t> last_kernel;
  };

  const ShmSegment& segment_;
  std::shared_ptr<Channel> owner_;  // Of the pins, which it frees when no kernel is running.
  std::map<Direction, Pinned> pinned_;
  cuda::MailboxArguments arguments_{};
};

}  // namespace accl::runtime
