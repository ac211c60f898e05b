#include "peer.h"

#include <algorithm>
#include <utility>

namespace accl::plugin {

Peer::Peer(std::unique_ptr<transport::Link> link, std::string own_name, Admit admit)
    : link_(std::move(link)), own_name_(std::move(own_name)), admit_(std::move(admit)) {}

// Frames for a connection that has been closed here may still be on their way, and are dropped.
template <typename Kind>
Kind* Peer::find(std::uint64_t number) const {
  const auto found = connections_.find(number);
  return found == connections_.end() ? nullptr : dynamic_cast<Kind*>(found->second);
}

void Peer::add(Connection& connection) {
  require(connections_.size() < Envelope::kConnections, "a link has a free connection number");
  do {
    last_number_ = (last_number_ + 1) % Envelope::kConnections;
  } while (!connections_.emplace(last_number_, &connection).second);
  connection.attach(*this, last_number_);
}

void Peer::remove(Connection& connection, const Error& cause) {
  connections_.erase(connection.number());
  std::erase(senders_, &connection);
  connection.end(cause);
}

void Peer::send_control(ControlKind kind, Frame frame) {
  frame.kind = FrameKind::kControl;
  frame.tag = kind;
  link_->post(frame, std::as_bytes(std::span(own_name_)));
}

void Peer::open(Sender& sender, std::uint64_t listener) {
  add(sender);
  senders_.push_back(&sender);
  link_->expect();
  send_control(kOpen, {.message = sender.number(), .amount = listener});
}

void Peer::close(Connection& connection) {
  const std::optional<std::uint64_t> far_number = connection.far_number();
  remove(connection, Error(ErrorCode::kAborted, "the connection is closed"));
  if (far_number) link_->post({.kind = FrameKind::kClosed, .group = *far_number}, {});
}

void Peer::lose(ErrorCode code, std::string_view what) {
  const Error cause(code, concat(name_, " ", what));
  while (!connections_.empty()) remove(*connections_.begin()->second, cause);
}

void Peer::on_closed(Connection& connection) {
  // The peer may have had these and be done with them, while later notes are still queued here.
  if (auto* sender = dynamic_cast<Sender*>(&connection)) sender->on_flushed();
  remove(connection,
         Error(ErrorCode::kPeerLost,
               concat(name_,
                      connection.far_number() ? " has closed the connection"
                                              : " no longer listens for this connection",
                      "; its communicator has failed, or was aborted or destroyed")));
}

void Peer::on_control(const Frame& frame, std::span<const std::byte> payload) {
  name_.assign(reinterpret_cast<const char*>(payload.data()), payload.size());
  const Frame refusal{.kind = FrameKind::kClosed, .group = frame.message};
  switch (frame.tag) {
    case kOpen:
      if (Receiver* receiver = admit_(frame.amount, frame.message)) {
        add(*receiver);
        send_control(kOpened, {.group = frame.message, .message = receiver->number()});
      } else {
        send_control(kPong);  // So that the connecting side can name us.
        link_->post(refusal, {});
      }
      return;
    case kOpened:
      if (auto* sender = find<Sender>(frame.group)) {
        sender->on_opened(frame.message);
      } else {
        link_->post(refusal, {});
      }
      return;
    case kPing:
      send_control(kPong);
      return;
    case kPong:
      return;
    default:
      fail_protocol("a note of an unknown kind");
  }
}

void Peer::on_note(const Frame& frame, std::span<const std::byte> payload) {
  silence_ = {};
  has_pinged_ = false;
  if (frame.kind == FrameKind::kControl) {
    on_control(frame, payload);
  } else if (Connection* connection = find(frame.group);
             connection != nullptr && frame.kind == FrameKind::kClosed) {
    on_closed(*connection);
  } else if (connection != nullptr) {
    connection->on_note(frame, payload);
  }
}

std::byte* Peer::landing(std::uint64_t message, std::uint64_t offset, std::size_t bytes) {
  const Envelope envelope = Envelope::unpack(message);
  auto* receiver = find<Receiver>(envelope.connection);
  return receiver == nullptr ? nullptr : receiver->landing(envelope, offset, bytes);
}

void Peer::landed(std::uint64_t message, std::size_t bytes) {
  const Envelope envelope = Envelope::unpack(message);
  if (auto* receiver = find<Receiver>(envelope.connection)) receiver->landed(envelope, bytes);
}

bool Peer::progress() {
  bool moved = false;
  for (auto entry = connections_.begin(); entry != connections_.end();) {
    Connection& connection = *(entry++)->second;
    moved |= connection.advance();
    if (connection.fault()) close(connection);
  }
  moved |= link_->progress(*this);
  // Answers to what has just arrived leave now, since NCCL may not call again.
  if (moved && link_->attention() == transport::Attention::kOnEvent) link_->progress(*this);
  if (std::ranges::any_of(senders_, &Sender::awaits_flush) && link_->flushed() &&
      !link_->is_broken()) {
    for (Sender* sender : senders_) sender->on_flushed();
  }
  return moved;
}

// A worker answers even while NCCL does not call it, so a slow rank is never taken for lost.
void Peer::tick(Clock::duration elapsed, Clock::duration timeout) {
  if (connections_.empty()) return;
  silence_ += elapsed;
  if (!has_pinged_ && silence_ > timeout / 4) {
    has_pinged_ = true;
    send_control(kPing);
  }
  if (silence_ > timeout) {
    const std::string obstacle = link_->obstacle();
    if (!obstacle.empty()) fail(ErrorCode::kPeerLost, obstacle);
    fail(ErrorCode::kPeerLost, "has not answered for ", to_seconds(timeout),
         " s (ACCL_TIMEOUT); it is frozen or cut off");
  }
}

std::size_t Peer::bulk_bytes() const {
  std::size_t bytes = 0;
  for (const auto& [number, connection] : connections_) bytes += connection->bulk_bytes();
  return bytes;
}

}  // namespace accl::plugin
