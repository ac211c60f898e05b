#include "connection.h"

#include <algorithm>
#include <functional>

#include "peer.h"

namespace accl::plugin {

void fail_protocol(const char* what) { fail(ErrorCode::kPeerLost, "sent ", what); }

Connection::Connection() {
  for (Request& one : requests_) one.connection = this;
}

Request* Connection::post(std::span<std::byte> data) {
  Request& next = request(posted());
  if (next.state.load(std::memory_order_relaxed) != Request::State::kFree) return nullptr;
  next.data = data;
  next.state.store(Request::State::kPending, std::memory_order_relaxed);
  ++posted_;
  return &next;
}

std::optional<std::size_t> Connection::collect(Request& request) {
  const bool is_final = ended();
  if (is_final) advance();  // A message may have arrived before the end, and its receive after.
  switch (request.state.load(std::memory_order_acquire)) {
    case Request::State::kDone:
      request.state.store(Request::State::kFree, std::memory_order_relaxed);
      return request.bytes;
    case Request::State::kPending:
      if (is_final) check();
      return {};
    case Request::State::kFree:
      break;
  }
  fail(ErrorCode::kInvalidArgument, "the request has already been reported as done");
}

void Connection::check() const {
  if (ended()) throw Error(*fault_);
}

bool Connection::uses(std::span<const std::byte> memory) const {
  return std::ranges::any_of(requests_, [&](const Request& one) {
    return one.state == Request::State::kPending &&
           std::less()(one.data.data(), memory.data() + memory.size()) &&
           std::less()(memory.data(), one.data.data() + one.data.size());
  });
}

void Connection::attach(Peer& peer, std::uint64_t number) {
  peer_ = &peer;
  number_ = number;
}

void Connection::end(const Error& cause) {
  release_buffers();
  if (!fault_) fault_ = cause;
  peer_ = nullptr;
  ended_.store(true, std::memory_order_release);
}

void Connection::send_note(Frame frame, std::span<const std::byte> payload) {
  if (peer_ == nullptr) return;
  frame.group = *far_number_;
  peer_->link().post(frame, payload);
}

}  // namespace accl::plugin
