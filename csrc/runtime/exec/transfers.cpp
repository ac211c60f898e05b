#include "runtime/exec/transfers.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "runtime/exec/batch.h"

namespace accl::runtime {
namespace {

class HostBatch final : private transport::RequestListener, public Batch {
 public:
  HostBatch(ExecContext& context, std::vector<Transfer> list, std::chrono::milliseconds limit)
      : Batch(context, limit, this),
        transfers_(std::move(list)),
        unsent_(std::ranges::count_if(transfers_, sends)) {}

  bool advance() override {
    if (requests_.empty()) {
      requests_.resize(transfers_.size());
      for (std::size_t index = 0; index < requests_.size(); ++index) {
        const Buffer& buffer = transfers_[index].buffer;
        post(requests_[index], transfers_[index],
             {static_cast<std::byte*>(buffer.data), buffer.bytes()});
      }
    }
    has_news_ = false;
    if (refused_ != nullptr) is_done(*refused_);
    while (done_ < requests_.size() && is_done(requests_[done_])) ++done_;
    finished = done_ == requests_.size();
    if (finished && done_ == 1 && !sends(transfers_[0]))
      completion->source = source_of(requests_[0]);
    return true;
  }

  Awaited awaited() const override { return first_pending(std::span(requests_).subspan(done_)); }

  bool has_done(const Transfer& transfer) const override {
    return requests_[&transfer - transfers_.data()].state == Request::State::kDone;
  }

  bool is_only_listening() const override { return unsent_ == 0; }

 private:
  void on_end(Request& request) override {
    if (request.state == Request::State::kRefused) refused_ = &request;
    if (sends(transfers_[&request - requests_.data()])) --unsent_;
    if (!std::exchange(has_news_, true)) on_ready();
  }

  std::span<const Transfer> transfers() const override { return transfers_; }

  void for_each_request(const std::function<void(const Request&)>& visit) const override {
    std::ranges::for_each(requests_, visit);
  }

  std::vector<Transfer> transfers_;
  std::vector<Request> requests_;
  std::ptrdiff_t unsent_;
  std::size_t done_ = 0;  // The requests before the first that is not.
  const Request* refused_ = nullptr;
  bool has_news_ = true;
};

}  // namespace

std::unique_ptr<Operation> start_host_transfers(ExecContext& context,
                                                std::vector<Transfer> transfers,
                                                std::chrono::milliseconds timeout) {
  return std::make_unique<HostBatch>(context, std::move(transfers), timeout);
}

}  // namespace accl::runtime
