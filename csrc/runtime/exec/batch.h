#pragma once

#include <functional>
#include <span>

#include "runtime/exec/context.h"

namespace accl::runtime {

// A transfer's request, without its data.
transport::Request request_for(const ExecContext& context, const Transfer& transfer);

// Sends and receives that start together: what those on host and on GPU memory have in common.
class Batch : public Operation {
 public:
  Batch(ExecContext& context, std::chrono::milliseconds limit, transport::RequestListener* listener)
      : Operation(limit), context_(context), listener_(listener) {}

  std::string describe() const override;
  std::vector<int> needed() const override;
  std::vector<int> unmatched() const override;
  std::size_t pulses() const override;

 protected:
  using Request = transport::Request;

  virtual void for_each_request(const std::function<void(const Request&)>& visit) const = 0;

  // Stands for a message that cannot be posted until the peer has done something.
  Request held_request(const Transfer& transfer) const;
  void post(Request& request, const Transfer& transfer, std::span<std::byte> data);
  // Whether its peer has gone before the message was matched.
  bool is_stranded(const Request& request, int peer) const {
    return request.state == Request::State::kPending && context_.members.has_departed(peer);
  }
  // Ends a receive that has not matched, or a message that was never posted.
  void do_without(Request& request);
  // Throws if the two sides disagree. `transfer` lets the error say what else would have fitted.
  bool is_done(const Request& request, const Transfer* transfer = nullptr) const;
  int source_of(const Request& request) const;
  Awaited first_pending(std::span<const Request> requests) const;

  ExecContext& context_;

 private:
  void add_needed(const Request& request, std::vector<int>& ranks) const;

  transport::RequestListener* listener_;
};

}  // namespace accl::runtime
