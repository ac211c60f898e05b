#include "sender.h"

#include "peer.h"

namespace accl::plugin {

void Sender::on_opened(std::uint64_t far_number) {
  if (far_number_ || far_number >= Envelope::kConnections)
    fail_protocol("a bad answer to a connection request");
  far_number_ = far_number;
  open_.store(true, std::memory_order_release);
}

std::uint64_t Sender::envelope_of(std::uint64_t sequence) {
  return Envelope{*far_number_, sequence, request(sequence).data.size()}.pack();
}

void Sender::transmit(Request& next) {
  if (is_small(next.data.size())) {
    send_note({.kind = FrameKind::kEager, .message = sent_}, next.data);
    unflushed_.push_back(&next);
  } else {
    unacknowledged_.push_back(sent_);
    bulk_bytes_ += next.data.size();
    peer()->link().write(envelope_of(sent_), next.data);
  }
  ++sent_;
}

bool Sender::advance() {
  if (peer() == nullptr) return false;
  const std::uint64_t before = sent_;
  const std::uint64_t end = posted();
  while (sent_ < end) {
    Request& next = request(sent_);
    if (sent_ >= receives_) {
      const std::size_t cost = cost_of(next.data.size());
      if (ahead_bytes_ + cost > kWindowBytes) break;
      ahead_.push_back(cost);
      ahead_bytes_ += cost;
    }
    transmit(next);
  }
  // Asking at half the window gets the answer here before it is needed.
  const bool asks = !has_asked_ && (sent_ < end || ahead_bytes_ > kWindowBytes / 2);
  if (asks) send_note({.kind = FrameKind::kOffer, .amount = receives_});
  has_asked_ |= asks;
  return sent_ != before || asks;
}

void Sender::learn(std::uint64_t receives) {
  for (; receives_ < receives && !ahead_.empty(); ++receives_) {
    ahead_bytes_ -= ahead_.front();
    ahead_.pop_front();
  }
  receives_ = std::max(receives_, receives);
}

void Sender::on_note(const Frame& frame, std::span<const std::byte> /*payload*/) {
  if (frame.kind == FrameKind::kCredit) {
    has_asked_ = false;
  } else if (frame.kind == FrameKind::kAck && std::erase(unacknowledged_, frame.message) != 0) {
    Request& done = request(frame.message);
    peer()->link().withdraw(envelope_of(frame.message));
    bulk_bytes_ -= done.data.size();
    done.finish(done.data.size());
  } else {
    fail_protocol("a note that makes no sense to a sender");
  }
  learn(frame.amount);
  advance();
}

void Sender::on_flushed() {
  for (Request* done : unflushed_) done->finish(done->data.size());
  unflushed_.clear();
}

void Sender::release_buffers() {
  for (const std::uint64_t sequence : unacknowledged_) {
    peer()->link().withdraw(envelope_of(sequence));
  }
}

}  // namespace accl::plugin
