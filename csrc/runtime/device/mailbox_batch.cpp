#include <algorithm>
#include <ranges>
#include <vector>

#include "runtime/device/device_batch.h"
#include "runtime/exec/batch.h"

namespace accl::runtime {
namespace {

// Follows a batch that the mailbox kernel runs alone. An empty message goes after each record, so
// that sides which disagree find out, and whoever waits knows for whom.
class MailboxBatch final : public Batch {
 public:
  MailboxBatch(ExecContext& context, std::shared_ptr<const DeviceTransfers> batch,
               cuda::KernelLog log)
      : Batch(context, batch->timeout, nullptr),
        batch_(std::move(batch)),
        state_(*batch_->state),
        log_(log) {
    for (const Transfer& transfer : batch_->transfers) {
      messages_.push_back(sends(transfer) ? held_request(transfer) : Request());
    }
    for (const Direction& direction : std::views::keys(batch_->turns))
      flows_.push_back({direction});
  }

  bool advance() override {
    moved_ = false;
    std::erase_if(flows_, [&](Flow& flow) { return advance(flow); });
    finished = flows_.empty() && log_.front_has_ended();
    return moved_ || finished;
  }

  Awaited awaited() const override { return first_pending(messages_); }

  std::vector<int> needed() const override {
    return batch_->with_waiting_peers(context_.members, Batch::needed());
  }

 private:
  struct Flow {
    Direction direction;
    // Places in the batch. Its transfers before those have been closed, and have been posted.
    std::size_t next_record = 0;
    std::size_t next_message = 0;
  };

  std::span<const Transfer> transfers() const override { return batch_->transfers; }

  void for_each_request(const std::function<void(const Request&)>& visit) const override {
    std::ranges::for_each(messages_, visit);
  }

  // Returns whether the flow has ended.
  bool advance(Flow& flow) {
    if (!batch_->has_turn(flow.direction)) return false;
    const auto [peer, is_sent] = flow.direction;
    const MailboxView mailbox(context_.segment, flow.direction);
    const std::uint64_t closed = mailbox.records();
    const std::uint64_t& known = state_.known_records[flow.direction];
    bool is_over = true;
    for (std::size_t index = 0; index < messages_.size(); ++index) {
      const Transfer& transfer = batch_->transfers[index];
      if (transfer.peer != peer || sends(transfer) != is_sent) continue;
      if (index >= flow.next_record && known != closed) {
        batch_->count_record(context_.segment, flow.direction);
        flow.next_record = index + 1;
        moved_ = true;
      }
      const bool is_closed = index < flow.next_record;
      Request& message = messages_[index];
      // A peer may exit as soon as its stream is done, before either CPU has followed.
      const bool is_posted = index < flow.next_message;
      if (is_closed && is_stranded(message, peer) &&
          (!is_sent || (!is_posted && mailbox.read_records() >= known))) {
        do_without(message);
      } else if (!is_posted && !is_done(message) && (is_closed || !is_sent)) {
        post(message, transfer, {});
        flow.next_message = index + 1;
        moved_ = true;
      }
      is_over &= is_done(message) && is_closed;
    }
    if (is_over) batch_->end_turn(context_.segment, flow.direction);
    moved_ |= is_over;
    return is_over;
  }

  std::shared_ptr<const DeviceTransfers> batch_;
  TransferState& state_;
  cuda::KernelLog log_;
  std::vector<Request> messages_;  // One for each transfer.
  std::vector<Flow> flows_;
  bool moved_ = false;
};

}  // namespace

std::unique_ptr<Operation> follow_mailbox_kernel(ExecContext& context,
                                                 std::shared_ptr<const DeviceTransfers> batch,
                                                 cuda::KernelLog log) {
  return std::make_unique<MailboxBatch>(context, std::move(batch), log);
}

}  // namespace accl::runtime
