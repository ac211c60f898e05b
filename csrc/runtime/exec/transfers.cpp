#include "runtime/exec/transfers.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <utility>

#include "runtime/exec/batch.h"
#include "runtime/exec/label.h"

namespace accl::runtime {
namespace {

using Fit = Transfer::Fit;

Message message_of(const ExecContext& context, const transport::Request& matched) {
  std::optional<Message> message = read_label(matched.sent_label, matched.sent_bytes);
  const std::optional<int> source = context.members.rank_of(matched.peer);
  if (!message || !source) {
    fail(ErrorCode::kMismatch, context.members.place("a receive"), ": ",
         source ? "the message is damaged" : "the sender is not in the group");
  }
  message->source = *source;
  return *message;
}

class HostBatch final : private transport::RequestListener, public Batch {
 public:
  HostBatch(ExecContext& context, std::vector<Transfer> list, std::chrono::milliseconds limit)
      : Batch(context, limit, this),
        transfers_(std::move(list)),
        unsent_(std::ranges::count_if(transfers_, sends)) {}

  bool advance() override {
    if (is_cancelled_) return finished = completion->is_cancelled = true;
    if (requests_.empty()) {
      requests_.resize(transfers_.size());
      for (std::size_t index = 0; index < requests_.size(); ++index) {
        const Buffer& buffer = transfers_[index].buffer;
        post(requests_[index], transfers_[index],
             {static_cast<std::byte*>(buffer.data), buffer.bytes()});
      }
    }
    has_news_ = false;
    if (lacks_memory_) {
      fail_for({context_.members.rank()}, ErrorCode::kSystem, context_.members.place(describe()),
               ": ", context_.members.describe(context_.members.rank()),
               " has no memory for a message of ", requests_[0].sent_bytes, " bytes");
    }
    if (refused_ != nullptr) is_done(*refused_, &transfer_of(*refused_));
    while (done_ < requests_.size() && is_done(requests_[done_])) ++done_;
    finished = done_ == requests_.size();
    if (finished) report_message();
    return true;
  }

  bool cancel() override {
    transport::Messenger& messenger = context_.control.messenger();
    const auto is_posted = [&](const Request& request) { return messenger.is_posted(request); };
    if (is_cancelled_) return true;
    if (std::ranges::any_of(transfers_, sends) || !std::ranges::all_of(requests_, is_posted)) {
      return false;
    }
    for (Request& request : requests_) messenger.take_back(request);
    is_cancelled_ = true;
    on_ready();
    return true;
  }

  Awaited awaited() const override { return first_pending(std::span(requests_).subspan(done_)); }

  bool has_done(const Transfer& transfer) const override {
    return requests_[&transfer - transfers_.data()].state == Request::State::kDone;
  }

  bool is_only_listening() const override { return unsent_ == 0; }

 private:
  Transfer& transfer_of(const Request& request) { return transfers_[&request - requests_.data()]; }

  // If the message suits the receive, the receive becomes the exact one for it. If not, it is left
  // as it is, and the messenger refuses it.
  void on_match(Request& request) override {
    Transfer& receive = transfer_of(request);
    if (receive.fit == Fit::kExact && !receive.any_tag) return;
    const std::optional<Message> sent = read_label(request.sent_label, request.sent_bytes);
    if (!sent || sent->format != receive.format.code) return;
    if (receive.fit != Fit::kNewAnyType && sent->type != receive.buffer.type) return;
    if (receive.fit == Fit::kExact && sent->bytes != receive.buffer.bytes()) return;
    if (receive.fit == Fit::kAtMost && sent->bytes > receive.buffer.bytes()) return;
    if (receive.fit > Fit::kAtMost) {
      // NOLINTNEXTLINE(*-no-malloc): the messenger must see no exception.
      receive.buffer.data = std::malloc(std::max<std::size_t>(sent->bytes, 1));
      lacks_memory_ = receive.buffer.data == nullptr;
      if (lacks_memory_) return;
      allocated_.reset(receive.buffer.data, std::free);
    }
    receive.tag = sent->tag;
    receive.any_tag = false;
    receive.buffer.type = sent->type;
    receive.buffer.count = sent->bytes / size_of(sent->type);
    request.label = label_of(receive);
    request.data = {static_cast<std::byte*>(receive.buffer.data), sent->bytes};
  }

  void report_message() {
    const auto receive = std::ranges::find_if_not(transfers_, sends);
    if (receive == transfers_.end() || !std::all_of(receive + 1, transfers_.end(), sends)) return;
    completion->message =
        std::make_unique<Message>(message_of(context_, requests_[receive - transfers_.begin()]));
    completion->message->data = std::move(allocated_);
    completion->source = completion->message->source;
  }

  void on_end(Request& request) override {
    if (request.state == Request::State::kRefused) refused_ = &request;
    if (sends(transfer_of(request))) --unsent_;
    if (!std::exchange(has_news_, true)) on_ready();
  }

  // What has ended without moving anything is not recorded as a receive.
  std::span<const Transfer> transfers() const override {
    if (finished && (is_cancelled_ || transfers_.front().fit == Fit::kProbe)) return {};
    return transfers_;
  }

  void for_each_request(const std::function<void(const Request&)>& visit) const override {
    std::ranges::for_each(requests_, visit);
  }

  std::vector<Transfer> transfers_;
  std::vector<Request> requests_;
  std::ptrdiff_t unsent_;
  std::size_t done_ = 0;  // The requests before the first that is not.
  const Request* refused_ = nullptr;
  std::shared_ptr<void> allocated_;
  bool has_news_ = true;
  bool lacks_memory_ = false;
  bool is_cancelled_ = false;
};

}  // namespace

std::unique_ptr<Operation> start_host_transfers(ExecContext& context,
                                                std::vector<Transfer> transfers,
                                                std::chrono::milliseconds timeout) {
  return std::make_unique<HostBatch>(context, std::move(transfers), timeout);
}

std::optional<Message> find_message(const ExecContext& context, const Transfer& probe) {
  transport::Request request = request_for(context, probe);
  if (!context.control.messenger().try_probe(request)) return {};
  return message_of(context, request);
}

}  // namespace accl::runtime
