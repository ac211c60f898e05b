#include <algorithm>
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
      messages_.push_back(held_request(transfer));
    }
    for (const auto& [direction, turn] : batch_->turns) flows_.push_back({direction, turn});
  }

  bool advance() override {
    // Read first, so that all that the kernel has written is then seen.
    has_ended_ = log_.front_has_ended();
    moved_ = false;
    std::erase_if(flows_, [&](Flow& flow) { return advance(flow); });
    finished = flows_.empty() && has_ended_;
    return moved_ || finished;
  }

  Awaited awaited() const override { return first_pending(messages_); }

 private:
  struct Flow {
    Direction direction;
    std::uint64_t turn;
    std::size_t next = 0;  // Of the batch's transfers. Its own before that have been posted.
  };

  std::span<const Transfer> transfers() const override { return batch_->transfers; }

  void for_each_request(const std::function<void(const Request&)>& visit) const override {
    std::ranges::for_each(messages_, visit);
  }

  // Returns whether the flow has ended.
  bool advance(Flow& flow) {
    if (state_.ended[flow.direction] < flow.turn) return false;
    const auto [peer, is_sent] = flow.direction;
    bool is_over = true;
    for (std::size_t index = 0; index < messages_.size(); ++index) {
      const Transfer& transfer = batch_->transfers[index];
      if (transfer.peer != peer || sends(transfer) != is_sent) continue;
      Request& message = messages_[index];
      if (index >= flow.next) {
        if (is_sent && !take_record(flow.direction)) return false;
        post(message, transfer, {});
        flow.next = index + 1;
        moved_ = true;
      }
      // A sender may exit as soon as its stream is done, before its CPU has followed.
      if (message.state == Request::State::kPending && !is_sent && has_ended_ &&
          context_.members.has_departed(peer)) {
        context_.control.messenger().take_back(message);
        message.state = Request::State::kDone;
      }
      is_over &= is_done(message);
    }
    if (is_over && !batch_->is_captured) ++state_.ended[flow.direction];
    moved_ |= is_over;
    return is_over;
  }

  bool take_record(Direction direction) {
    std::uint64_t& followed = state_.followed_records[direction.first];
    if (MailboxView(context_.segment, direction).records() == followed) return false;
    ++followed;
    return true;
  }

  std::shared_ptr<const DeviceTransfers> batch_;
  TransferState& state_;
  cuda::KernelLog log_;
  std::vector<Request> messages_;  // One for each transfer.
  std::vector<Flow> flows_;
  bool has_ended_ = false;
  bool moved_ = false;
};

}  // namespace

std::unique_ptr<Operation> follow_mailbox_kernel(ExecContext& context,
                                                 std::shared_ptr<const DeviceTransfers> batch,
                                                 cuda::KernelLog log) {
  return std::make_unique<MailboxBatch>(context, std::move(batch), log);
}

}  // namespace accl::runtime
