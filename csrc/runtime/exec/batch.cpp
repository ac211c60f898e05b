#include "runtime/exec/batch.h"

#include <algorithm>

namespace accl::runtime {
namespace {

// What the two sides compare: the count, then the tag and the type.
transport::Label label_of(const Transfer& transfer) {
  return {transfer.buffer.count, (std::uint64_t{static_cast<std::uint32_t>(transfer.tag)} << 32) |
                                     static_cast<std::uint8_t>(transfer.buffer.type)};
}

std::string describe_label(const transport::Label& label) {
  return concat(label[0], " elements of ", name_of(static_cast<DataType>(label[1] & 0xff)),
                " with tag ", static_cast<std::int32_t>(label[1] >> 32));
}

}  // namespace

std::string Batch::describe() const {
  if (transfers().size() != 1) return concat("a batch of ", transfers().size(), " transfers");
  const Transfer& only = transfers().front();
  return concat(sends(only) ? "send to " : "receive from ",
                only.peer == kAnySource ? "any rank" : concat("rank ", only.peer), " with tag ",
                only.tag);
}

std::vector<int> Batch::needed() const {
  std::vector<int> ranks;
  for_each_request([&](const Request& request) { add_needed(request, ranks); });
  return ranks;
}

std::vector<int> Batch::unmatched() const {
  std::vector<int> ranks;
  for_each_request([&](const Request& request) {
    if (!request.granted && request.pulses == 0 && request.sent_bytes == 0) {
      add_needed(request, ranks);
    }
  });
  return ranks;
}

std::size_t Batch::pulses() const {
  std::size_t sum = 0;
  for_each_request([&](const Request& request) { sum += request.pulses; });
  return sum;
}

void Batch::post(Request& request, const Transfer& transfer, std::span<std::byte> data) {
  const bool on_host = transfer.buffer.device == kHostMemory;
  request =
      on_host
          ? context_.control.request(transfer.peer, transport::Channel::kHostTransfer, transfer.tag)
          : context_.control.request(transfer.peer, transport::Channel::kDeviceTransfer, 0);
  request.label = label_of(transfer);
  request.data = data;
  request.listener = listener_;
  if (!sends(transfer)) {
    context_.control.messenger().receive(request);
  } else if (context_.members.has_departed(transfer.peer)) {
    request.state = Request::State::kPending;  // An eager send would pass for delivered.
  } else {
    context_.control.messenger().send(request);
  }
}

bool Batch::is_done(const Request& request) const {
  if (request.state != Request::State::kRefused) return request.state == Request::State::kDone;
  fail_for({source_of(request), context_.members.rank()}, ErrorCode::kMismatch,
           context_.members.place(describe()), ": ", context_.members.describe(source_of(request)),
           " sent ", describe_label(request.sent_label), ", ",
           context_.members.describe(context_.members.rank()), " expected ",
           describe_label(request.label));
}

int Batch::source_of(const Request& request) const {
  const std::optional<int> rank = context_.members.rank_of(request.peer);
  if (!rank)
    fail(ErrorCode::kMismatch, context_.members.place(describe()), ": a stranger sent the message");
  return *rank;
}

Awaited Batch::first_pending(std::span<const Request> requests) const {
  const auto found = std::ranges::find(requests, Request::State::kPending, &Request::state);
  return {found == requests.end() ? -1 : context_.members.rank_of(found->peer).value_or(-1)};
}

void Batch::add_needed(const Request& request, std::vector<int>& ranks) const {
  if (request.state != Request::State::kPending) return;
  if (const std::optional<int> rank = context_.members.rank_of(request.peer))
    ranks.push_back(*rank);
  if (request.peer != transport::kAnyPeer) return;
  // Any rank could have been the sender, unless it left in good order.
  for (const auto& [rank, departure] : context_.members.departures()) {
    if (!departure.loss.empty() && !context_.control.may_have_closed(rank)) ranks.push_back(rank);
  }
}

}  // namespace accl::runtime
