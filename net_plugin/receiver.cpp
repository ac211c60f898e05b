#include "receiver.h"

#include <algorithm>

#include "peer.h"

namespace accl::plugin {
namespace {

// A sender counts a message against its window only until the receive is posted, but its copy is
// kept until it and all before it are whole.
constexpr std::size_t kMostCopiedBytes = (abi::kRequestsPerComm + 1) * kWindowBytes;

}  // namespace

std::uint64_t Receiver::sequence_of(const Envelope& envelope) const {
  return delivered_ + ((envelope.sequence - delivered_) % Envelope::kSequences);
}

bool Receiver::fits(std::uint64_t sequence, std::size_t bytes) {
  const std::size_t room = request(sequence).data.size();
  if (bytes <= room) return true;
  fault_.emplace(ErrorCode::kMismatch,
                 concat("a message of ", bytes, " bytes came for a receive of ", room,
                        "; check that all ranks pass the same sizes, and have the same NCCL_PROTO, "
                        "NCCL_ALGO and NCCL_BUFFSIZE"));
  return false;
}

Receiver::Arrival* Receiver::expect(std::uint64_t sequence, std::size_t bytes) {
  if (const auto found = arrivals_.find(sequence); found != arrivals_.end()) {
    if (found->second.bytes != bytes) fail_protocol("one message with two sizes");
    return &found->second;
  }
  if (sequence < delivered_) fail_protocol("a message twice");
  Arrival arrival{.bytes = bytes, .missing = bytes};
  if (sequence < posted()) {
    if (!fits(sequence, bytes)) return nullptr;
    arrival.place = request(sequence).data.data();
  } else {
    copied_bytes_ += cost_of(bytes);
    if (bytes > kWindowBytes || copied_bytes_ > kMostCopiedBytes) {
      fail_protocol("more than its window holds");
    }
    arrival.copy = std::make_unique_for_overwrite<std::byte[]>(bytes);
    arrival.place = arrival.copy.get();
  }
  if (!is_small(bytes)) bulk_bytes_ += bytes;
  return &arrivals_.emplace(sequence, std::move(arrival)).first->second;
}

std::byte* Receiver::landing(const Envelope& envelope, std::uint64_t offset, std::size_t bytes) {
  if (is_small(envelope.bytes)) fail_protocol("a small message as data");
  const Arrival* arrival = expect(sequence_of(envelope), envelope.bytes);
  if (arrival == nullptr) return nullptr;
  if (bytes > arrival->missing || offset > arrival->bytes - bytes) {
    fail_protocol("data past the end of a message");
  }
  return arrival->place + offset;
}

void Receiver::landed(const Envelope& envelope, std::size_t bytes) {
  const std::uint64_t sequence = sequence_of(envelope);
  Arrival& arrival = arrivals_.at(sequence);
  arrival.missing -= bytes;
  if (arrival.missing != 0) return;
  peer()->link().await_writers(envelope.pack());
  bulk_bytes_ -= arrival.bytes;
  send_note({.kind = FrameKind::kAck, .message = sequence, .amount = posted()});
  advance();
}

void Receiver::release_buffers() {
  if (peer() == nullptr) return;
  for (const auto& [sequence, arrival] : arrivals_) {
    peer()->link().await_writers(Envelope{number(), sequence, arrival.bytes}.pack());
  }
}

void Receiver::on_note(const Frame& frame, std::span<const std::byte> payload) {
  if (frame.kind == FrameKind::kOffer) {
    asked_ = frame.amount;
  } else if (frame.kind != FrameKind::kEager || arrivals_.contains(frame.message)) {
    fail_protocol("a note that makes no sense to a receiver");
  } else if (Arrival* arrival = expect(frame.message, payload.size())) {
    std::ranges::copy(payload, arrival->place);
    arrival->missing = 0;
  }
  advance();
}

bool Receiver::advance() {
  const std::uint64_t before = delivered_;
  const std::uint64_t end = posted();
  for (; delivered_ < end && !arrivals_.empty(); ++delivered_) {
    const auto& [sequence, arrival] = *arrivals_.begin();
    if (sequence != delivered_ || arrival.missing != 0 || !fits(sequence, arrival.bytes)) break;
    if (arrival.copy) {
      std::copy_n(arrival.place, arrival.bytes, request(sequence).data.data());
      copied_bytes_ -= cost_of(arrival.bytes);
    }
    request(sequence).finish(arrival.bytes);
    arrivals_.erase(arrivals_.begin());
  }
  const bool answers = asked_ && end > *asked_;
  if (answers) {
    asked_.reset();
    send_note({.kind = FrameKind::kCredit, .amount = end});
  }
  return delivered_ != before || answers;
}

}  // namespace accl::plugin
