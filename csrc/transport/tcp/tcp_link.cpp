#include "transport/tcp/tcp_link.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/wire.h"
#include "transport/tcp/tcp_transport.h"

namespace accl::transport {
namespace {

// Once the peer is lost, how long its connections may still deliver its last words.
constexpr auto kLastWordsTime = std::chrono::milliseconds(50);
constexpr auto kStallCheckEvery = std::chrono::milliseconds(200);
// A frozen peer sends no receipt. After this long, its host's acknowledgement must do.
constexpr auto kReceiptTime = std::chrono::milliseconds(400);
// After this long, notes for a peer that is cut off hold up no one. They are still kept for it.
constexpr auto kStuckTime = std::chrono::seconds(3);

}  // namespace

TcpLink::TcpLink(TcpTransport& transport, PeerId peer)
    : transport_(transport),
      peer_(peer),
      reconnector_(transport, peer),
      stripes_(transport, reconnector_,
               [this](std::unique_ptr<Socket> socket, TcpPurpose purpose) -> TcpConnection& {
                 return keep(std::move(socket), purpose, true);
               }) {}

// The goodbye only spares the peer from calling again, so it need not arrive.
TcpLink::~TcpLink() {
  if (notes_ != nullptr && notes_->idle()) {
    notes_->queue(bytes_of(frame_of(TcpWord::kGoodbye)));
    notes_->send();
  }
  transport_.forget(peer_);
}

void TcpLink::post(const Frame& frame, std::span<const std::byte> payload) {
  log_.add(frame, payload);
  if (notes_ == nullptr) stuck_since_ = Clock::now();
  wanted_ = true;
  needed_ |= frame.kind != FrameKind::kControl && frame.kind != FrameKind::kClosed;
}

void TcpLink::withdraw(std::uint64_t message) {
  stripes_.withdraw(message);
  for (TcpConnection& connection : connections_) connection.withdraw(message);
}

void TcpLink::await_writers(std::uint64_t message) {
  for (TcpConnection& connection : connections_) connection.await_writer(message);
}

void TcpLink::lose(std::string what) {
  if (!loss_) loss_ = Loss{std::move(what), Clock::now()};
}

bool TcpLink::flush_notes() {
  if (loss_ || notes_ == nullptr || (!log_.has_news() && asked_ == awaited_)) return false;
  notes_->queue(log_.take_news());
  if (std::exchange(asked_, awaited_) != awaited_) send_receipt(*notes_, true);
  return notes_->send();
}

template <typename Action>
bool TcpLink::guard(TcpConnection& connection, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    lose(concat("has died or lost its connection (", error.what(), ")"));
    end(connection, error.what());
    return false;
  }
}

bool TcpLink::take_back_lent(LinkListener& listener) {
  if (!has_lent_) return false;
  bool moved = false;
  for (TcpConnection& connection : connections_) {
    if (connection.is_lent())
      moved |= guard(connection, [&] { return connection.take_back(listener); });
  }
  return flush_notes() || moved;
}

bool TcpLink::move_bulk(LinkListener& listener) {
  for (TcpConnection& connection : connections_) {
    if (!connection.is_open() || connection.is_lent()) continue;
    has_lent_ |= guard(connection, [&] {
      connection.lend(listener);
      return connection.is_lent();
    });
  }
  const bool moved = take_back_lent(listener);
  has_lent_ = std::ranges::any_of(connections_, &TcpConnection::is_lent);
  return moved;
}

bool TcpLink::exchange(LinkListener& listener) {
  listener_ = &listener;
  // Notes go first, and again as soon as reading has made more: the peer may be waiting for them.
  bool moved = flush_notes();
  moved |= take_back_lent(listener);
  for (TcpConnection& connection : connections_) {
    if (!connection.is_open() || connection.is_lent()) continue;
    moved |= guard(connection, [&] { return connection.receive(*this, listener); });
    if (!connection.is_open()) continue;
    moved |= flush_notes();
    if (connection.is_over() || (connection.is_retired && !connection.is_ours())) {
      end(connection, connection.failure());
      moved = true;
    } else if (!loss_) {
      moved |= connection.send();
    }
  }
  if (!endings_.empty()) {
    for (const Frame& ending : std::exchange(endings_, {})) settle(ending);
  }
  if (!loss_ && notes_ != nullptr) moved |= stripes_.deal(*notes_);
  return move_bulk(listener) || moved;
}

bool TcpLink::progress(LinkListener& listener) {
  bool moved = false;
  if (!loss_ && transport_.now() >= next_check_) {
    next_check_ = transport_.now() + kStallCheckEvery;
    end_stalled();
  }
  if (!loss_ && notes_ == nullptr && wanted_) moved = connect();
  if (!loss_ && notes_ != nullptr) moved |= stripes_.dial();
  moved |= exchange(listener);
  stripes_.on_pass(moved);
  // No event tells that a helper is done, so the engine must not sleep.
  if (has_lent_ && !moved) transport_.threads().help();
  moved |= has_lent_;
  if (loss_ && !moved && Clock::now() - loss_->time > kLastWordsTime) {
    fail(ErrorCode::kPeerLost, loss_->what);
  }
  return moved;
}

Attention TcpLink::attention() const {
  if (loss_ || (notes_ == nullptr && wanted_)) return Attention::kOnEvent;
  // No event tells that acknowledgements have made room.
  if (stripes_.has_work()) return Attention::kSoon;
  const bool busy = log_.has_news() || asked_ != awaited_ ||
                    !std::ranges::all_of(connections_, [](const TcpConnection& connection) {
                      return connection.is_open() && connection.idle();
                    });
  return busy ? Attention::kOnEvent : Attention::kNone;
}

bool TcpLink::is_excused() const {
  return loss_ || log_.begin() == log_.end() ||
         (notes_ == nullptr && reconnector_.was_ever_up() &&
          Clock::now() - stuck_since_ > kStuckTime);
}

// Closing a socket with unread data resets it, and drops what it has not yet delivered.
bool TcpLink::flushed() const {
  return is_excused() ||
         (notes_ != nullptr && !log_.has_news() && notes_->idle() && notes_->unsent() == 0);
}

// A reset can take with it even what the peer's host has acknowledged.
bool TcpLink::delivered() const {
  if (is_excused()) return true;
  const Clock::time_point now = Clock::now();
  if (std::exchange(awaited_, log_.end()) != log_.end()) awaited_since_ = now;
  return now - awaited_since_ > kReceiptTime && notes_ != nullptr && flushed() &&
         notes_->unacknowledged() == 0;
}

void TcpLink::count(Traffic& traffic) const {
  traffic.reconnects += reconnects_;
  traffic.saved_bytes += stripes_.saved_bytes();
  traffic.connections += stripes_.in_use();
}

}  // namespace accl::transport
