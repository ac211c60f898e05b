#include "transport/tcp_link.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/wire.h"
#include "transport/tcp_transport.h"

namespace accl::transport {
namespace {

using std::chrono::microseconds;

// Data connections are opened only for a peer that is sent this much.
constexpr std::uint64_t kStripeFrom = 512 * kKiB;
constexpr auto kConnectTime = std::chrono::seconds(20);
// A fresh dial gets through sooner after an outage than one that the kernel has backed off.
constexpr auto kDialTime = std::chrono::milliseconds(4000);
constexpr auto kRedialPause = std::chrono::milliseconds(500);
// How long the other routes get once the likeliest has refused us, or the peer has got through.
constexpr auto kSecondThoughtsTime = std::chrono::milliseconds(1300);
// After one connection ends, how long the others may deliver the peer's last words.
constexpr auto kLastWordsTime = std::chrono::milliseconds(50);
// Reading every backlog costs a call each, so a full set is not asked again sooner than this.
constexpr auto kDealPause = microseconds(100);

std::string describe_unreachable(std::string_view tried) {
  return concat("cannot be reached (", tried,
                "); if it is running, see NCCL_SOCKET_IFNAME and ACCL_PORT_RANGE");
}

}  // namespace

TcpLink::TcpLink(TcpTransport& transport, std::uint64_t peer)
    : transport_(transport), peer_(peer) {}

TcpLink::~TcpLink() { transport_.forget(peer_, data_dials_); }

void TcpLink::adopt(Doorman::Guest guest) {
  TcpConnection& connection = connections_.emplace_back(std::move(guest.socket));
  if (guest.hello.purpose != kNotes) return;
  their_notes_ = &connection;
  // If both sides have called at once, each keeps writing to its own connection.
  if (notes_ == nullptr && !note_dialer_) notes_ = &connection;
}

void TcpLink::post(const Frame& frame, std::span<const std::byte> payload) {
  Frame sized = frame;
  sized.length = static_cast<std::uint32_t>(payload.size());
  for (const std::span<const std::byte> part : {bytes_of(sized), payload}) {
    outbox_.insert(outbox_.end(), part.begin(), part.end());
  }
  wanted_ = true;
  needed_ |= frame.kind != FrameKind::kControl && frame.kind != FrameKind::kClosed;
}

void TcpLink::write(std::uint64_t message, std::span<const std::byte> data) {
  waiting_.push_back({message, 0, data});
  data_bytes_ += data.size();
}

void TcpLink::withdraw(std::uint64_t message) {
  std::erase_if(waiting_, [&](const auto& piece) { return piece.message == message; });
  for (TcpConnection& connection : connections_) connection.withdraw(message);
}

void TcpLink::lose(std::string what) {
  if (!loss_) loss_ = Loss{std::move(what), Clock::now()};
}

bool TcpLink::dial_for_notes() {
  if (notes_ != nullptr || !wanted_) return false;
  if (!note_dialer_) {
    if (!tried_.empty() && Clock::now() - dialed_ < kRedialPause) return false;
    contact_ = transport_.contact(peer_);
    if (!contact_) {
      lose("is in none of this rank's groups");
      return true;
    }
    note_dialer_.emplace(transport_.poller(), transport_.routes_to(*contact_), contact_->port,
                         transport_.hello(*contact_, kNotes));
    dialed_ = Clock::now();
  }
  try {
    if (std::unique_ptr<Socket> socket = note_dialer_->progress()) {
      log_info(concat("connected to ", note_dialer_->route().to.text(), " port ", contact_->port));
      notes_ = &connections_.emplace_back(std::move(socket));
    } else {
      const bool in_doubt = note_dialer_->refused() || their_notes_ != nullptr;
      if (note_dialer_->silence() < (in_doubt ? kSecondThoughtsTime : kDialTime)) return false;
      fail(ErrorCode::kPeerLost, note_dialer_->report());
    }
  } catch (const Error& error) {
    tried_ = error.what();
    on_failed_dial();
  }
  note_dialer_.reset();
  return true;
}

// Silence may be a link that will come back. Only a call that needs the peer limits the wait for
// that, so the notes that a stall sets off cannot turn the stall into a loss.
void TcpLink::on_failed_dial() {
  notes_ = their_notes_;
  if (notes_ != nullptr) return;
  // The upper bound leaves out any time for which this process was stopped.
  if (needed_)
    in_vain_ += std::clamp<Clock::duration>(Clock::now() - dialed_, kRedialPause, kDialTime);
  if (note_dialer_->refused() || in_vain_ >= kConnectTime) {
    lose("has died or " + describe_unreachable(tried_));
  }
}

std::size_t TcpLink::wanted_stripes() const {
  const std::size_t tuned = transport_.tuning().connections;
  return tuned != 0 ? std::min(tuned, Growth::kMost) : growth_.wanted();
}

// A data connection that cannot be made is done without.
bool TcpLink::dial_for_data() {
  if (data_bytes_ >= kStripeFrom && data_dials_ < wanted_stripes()) {
    if (!contact_) contact_ = transport_.contact(peer_);
    while (contact_ && data_dials_ < wanted_stripes() && transport_.reserve_connection()) {
      data_dialers_.emplace_back(transport_.poller(),
                                 transport_.routes_for_stripe(*contact_, data_dials_++),
                                 contact_->port, transport_.hello(*contact_, kData));
    }
  }
  return data_dialers_.remove_if([&](Dialer& dialer) {
    try {
      std::unique_ptr<Socket> socket = dialer.progress();
      if (!socket) return false;
      stripes_.push_back({&connections_.emplace_back(std::move(socket))});
      stripes_.back().gauge.set_round_trip(stripes_.back().connection->round_trip());
    } catch (const Error& error) {
      log_info(concat("a data connection failed: ", error.what()));
    }
    return true;
  }) != 0;
}

bool TcpLink::deal() {
  if (waiting_.empty() || notes_ == nullptr) return was_backlogged_ = false;
  const Clock::time_point now = Clock::now();
  if (was_backlogged_ && now - last_deal_ < kDealPause) return false;
  fallback_.connection = notes_;
  const std::span<Stripe> stripes =
      stripes_.empty() ? std::span(&fallback_, 1)
                       : std::span(stripes_).first(std::min(stripes_.size(), wanted_stripes()));
  for (auto& [connection, gauge] : stripes) {
    const std::size_t held = connection->held();
    const bool at_rest = gauge.backlog() == 0 && connection != notes_;
    gauge.observe(now, connection->written() + held,
                  at_rest ? 0 : connection->unacknowledged() + held);
  }

  std::size_t dealt = 0;
  while (!waiting_.empty() && dealt < kMiB) {
    TcpConnection::Piece& rest = waiting_.front();
    const auto size_for = [&](const Stripe& stripe) {
      const std::size_t usual = stripe.gauge.piece_bytes();
      return rest.data.size() < usual + (usual / 4) ? rest.data.size() : usual;
    };
    // A full connection still competes: waiting for it may beat using a slow one.
    Stripe& best = *std::ranges::min_element(stripes, {}, [&](const Stripe& stripe) {
      return stripe.gauge.seconds_to_deliver(size_for(stripe)) +
             (stripe.connection->idle() ? 0 : 1);
    });
    if (best.gauge.full() || !best.connection->idle()) break;
    const std::size_t bytes = size_for(best);
    best.connection->start({rest.message, rest.offset, rest.data.first(bytes)});
    best.gauge.add(bytes + sizeof(Frame));
    dealt += bytes;
    rest.offset += bytes;
    rest.data = rest.data.subspan(bytes);
    if (rest.data.empty()) waiting_.pop_front();
    best.connection->send();
  }
  if (was_backlogged_ && data_dialers_.empty()) growth_.observe(now - last_deal_, dealt);
  was_backlogged_ = !waiting_.empty() && dealt < kMiB;
  last_deal_ = now;
  return dealt != 0;
}

bool TcpLink::exchange(LinkListener& listener) {
  bool moved = false;
  const auto flush_notes = [&] {
    if (notes_ == nullptr || outbox_.empty()) return;
    notes_->queue(outbox_);
    outbox_.clear();
    moved |= notes_->send();
  };
  const auto attempt = [&](const auto& action) {
    try {
      action();
      return true;
    } catch (const Error& error) {
      lose(concat("has died or lost its connection (", error.what(), ")"));
      return false;
    }
  };
  // Notes go first, and again as soon as reading has made more: the peer may be waiting for them.
  if (!loss_) attempt(flush_notes);
  for (TcpConnection& connection : connections_) {
    if (std::ranges::count(ended_, &connection) != 0) continue;
    if (!attempt([&] { moved |= connection.receive(listener); })) ended_.push_back(&connection);
    if (loss_) continue;
    attempt([&] {
      flush_notes();
      moved |= connection.send();
    });
  }
  if (!loss_) attempt([&] { moved |= deal(); });
  return moved;
}

bool TcpLink::progress(LinkListener& listener) {
  bool moved = false;
  if (!loss_) moved = dial_for_notes();
  if (!loss_) moved |= dial_for_data();
  moved |= exchange(listener);
  if (loss_ && !moved && Clock::now() - loss_->time > kLastWordsTime) {
    fail(ErrorCode::kPeerLost, loss_->what);
  }
  return moved;
}

Attention TcpLink::attention() const {
  // No event tells that acknowledgements have made room.
  if (!waiting_.empty() && !loss_) return Attention::kSoon;
  const bool busy = loss_ || note_dialer_ || !outbox_.empty() ||
                    !std::ranges::all_of(connections_, &TcpConnection::idle);
  return busy ? Attention::kOnEvent : Attention::kNone;
}

// Closing a socket with unread data resets it, and drops what it has not yet delivered.
bool TcpLink::flushed() const {
  return loss_ ||
         (outbox_.empty() && (notes_ == nullptr || (notes_->idle() && notes_->unsent() == 0)));
}

bool TcpLink::delivered() const {
  return flushed() && (loss_ || notes_ == nullptr || notes_->unacknowledged() == 0);
}

std::string TcpLink::obstacle() const {
  if (notes_ != nullptr || (note_dialer_ ? note_dialer_->reached() : tried_.empty())) return {};
  return describe_unreachable(tried_.empty() ? note_dialer_->report() : tried_);
}

}  // namespace accl::transport
