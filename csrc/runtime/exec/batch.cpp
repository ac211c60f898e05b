#include "runtime/exec/batch.h"

#include <algorithm>

#include "runtime/core/call_sites.h"
#include "runtime/exec/label.h"

namespace accl::runtime {
namespace {

using Fit = Transfer::Fit;

std::string describe_tag(const Transfer& transfer) {
  return transfer.any_tag ? " with any tag" : concat(" with tag ", transfer.tag);
}

std::string describe_expected(const Transfer& receive) {
  std::string contents = describe_contents(label_of(receive));
  if (receive.fit == Fit::kExact || receive.format.code == Format::kObject) return contents;
  if (receive.fit == Fit::kAtMost) return "at most " + contents;
  if (receive.fit == Fit::kNew) return "any number of" + contents.substr(contents.find(' '));
  return "numbers";
}

}  // namespace

std::string Batch::describe() const {
  if (transfers().size() != 1) return concat("a batch of ", transfers().size(), " transfers");
  const Transfer& only = transfers().front();
  const char* const receives = only.fit == Fit::kProbe ? "probe of " : "receive from ";
  return concat(sends(only) ? "send to " : receives,
                only.peer == kAnySource ? "any rank" : context_.members.name(only.peer),
                describe_tag(only));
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

transport::Request request_for(const ExecContext& context, const Transfer& transfer) {
  const std::uint64_t tag = transfer.any_tag ? transport::kAnyTag : transfer.tag;
  transport::Request request =
      transfer.buffer.device == kHostMemory
          ? context.control.request(transfer.peer, transport::Channel::kHostTransfer, tag)
          : context.control.request(transfer.peer, transport::Channel::kDeviceTransfer, 0);
  request.label = label_of(transfer);
  return request;
}

transport::Request Batch::held_request(const Transfer& transfer) const {
  Request request = request_for(context_, transfer);
  request.state = Request::State::kPending;
  return request;
}

void Batch::post(Request& request, const Transfer& transfer, std::span<std::byte> data) {
  request = request_for(context_, transfer);
  request.data = data;
  request.listener = listener_;
  if (transfer.fit == Fit::kProbe) {
    context_.control.messenger().probe(request);
  } else if (!sends(transfer)) {
    context_.control.messenger().receive(request);
  } else if (context_.members.has_departed(transfer.peer)) {
    request.state = Request::State::kPending;  // An eager send would pass for delivered.
  } else {
    context_.control.messenger().send(request);
  }
}

void Batch::do_without(Request& request) {
  context_.control.messenger().take_back(request);
  request.state = Request::State::kDone;
}

bool Batch::is_done(const Request& request, const Transfer* transfer) const {
  if (request.state != Request::State::kRefused) return request.state == Request::State::kDone;
  const std::string expected =
      transfer != nullptr
          ? describe_expected(*transfer) + describe_tag(*transfer)
          : concat(describe_contents(request.label), " with tag ", tag_in(request.label));
  const std::string_view site = innermost_frames(text_of(transfers().front().origin.site));
  fail_for({source_of(request), context_.members.rank()}, ErrorCode::kMismatch,
           context_.members.place(describe()), ": ", context_.members.describe(source_of(request)),
           " sent ", describe_contents(request.sent_label), " with tag ",
           tag_in(request.sent_label), ", ", context_.members.describe(context_.members.rank()),
           " expected ", expected, site.empty() ? "" : " at ", site);
}

int Batch::source_of(const Request& request) const {
  const std::optional<int> rank = context_.members.rank_of(request.peer);
  if (!rank)
    fail(ErrorCode::kMismatch, context_.members.place(describe()),
         ": the sender is not in the group");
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
