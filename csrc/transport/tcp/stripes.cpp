#include "transport/tcp/stripes.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "transport/tcp/tcp_transport.h"

namespace accl::transport {
namespace {

// Reading every backlog costs a call each, so a full set is not asked again sooner than this.
constexpr auto kDealPause = std::chrono::microseconds(100);
constexpr auto kLagPause = std::chrono::microseconds(250);
// From one dial to the next: after a connection that worked, and at most.
constexpr auto kLeastStripePause = std::chrono::milliseconds(10);
constexpr auto kMostStripePause = std::chrono::seconds(30);

}  // namespace

Stripes::Stripes(TcpTransport& transport, Reconnector& reconnector, Keep keep)
    : transport_(transport),
      reconnector_(reconnector),
      keep_(std::move(keep)),
      compressor_(transport.lossless()) {}

Stripes::~Stripes() { transport_.release_connections(stripes_.size()); }

void Stripes::write(std::uint64_t message, std::span<const std::byte> data) {
  waiting_.push_back({message, 0, data});
  bytes_ += data.size();
}

void Stripes::withdraw(std::uint64_t message) {
  std::erase_if(waiting_, [&](const Piece& piece) { return piece.message == message; });
}

void Stripes::resend(std::span<const Piece> pieces) {
  waiting_.insert(waiting_.begin(), pieces.begin(), pieces.end());
}

std::size_t Stripes::wanted() const {
  const std::size_t tuned = transport_.tuning().connections;
  return tuned != 0 ? std::min(tuned, Growth::kMost) : growth_.wanted();
}

std::size_t Stripes::in_use() const { return std::min(connected_, wanted()); }

void Stripes::forget(const TcpConnection& connection) {
  if (fallback_.connection == &connection) fallback_.connection = nullptr;
  const auto stripe = std::ranges::find(stripes_, &connection, &Stripe::connection);
  if (stripe == stripes_.end()) return;
  stripe->connection = nullptr;
  --connected_;
}

// A socket whose buffer has been set can never go back to the kernel's tuning.
void Stripes::retire_all() {
  for (Stripe& stripe : stripes_) {
    if (stripe.connection == nullptr) continue;
    stripe.connection->is_retired = true;
    stripe.connection->queue(bytes_of(frame_of(TcpWord::kRetire)));
    stripe.connection = nullptr;
    stripe.pause = {};
  }
  connected_ = 0;
}

// A data connection that cannot be made is done without, and tried again ever more seldom.
bool Stripes::dial(Stripe& stripe, std::size_t index) {
  const Clock::time_point now = transport_.now();
  if (!stripe.dialer) {
    if (index >= wanted() || now < stripe.dialed_at + stripe.pause) return false;
    stripe.dialed_at = now;
    stripe.pause =
        std::clamp<Clock::duration>(4 * stripe.pause, kLeastStripePause, kMostStripePause);
    const Contact* contact = reconnector_.contact();
    if (contact == nullptr || descriptors_are_scarce()) return false;
    stripe.purpose = reconnector_.next_purpose(true);
    stripe.dialer.emplace(transport_.poller(), transport_.routes_for_stripe(*contact, index),
                          contact->port, transport_.hello(*contact, stripe.purpose));
    ++dialing_;
  }
  try {
    if (std::unique_ptr<Socket> socket = stripe.dialer->progress()) {
      stripe.connection = &keep_(std::move(socket), stripe.purpose);
      stripe.connection->fix_send_buffer(buffer_bytes_);
      stripe.rate_estimator = {};
      stripe.rate_estimator.set_round_trip(stripe.connection->round_trip());
      stripe.pause = kLeastStripePause;
      ++connected_;
    } else if (stripe.dialer->silence() < Dialer::kTimeout &&
               now - stripe.dialed_at < kMostStripePause) {
      return false;
    } else {
      fail(ErrorCode::kPeerLost, stripe.dialer->report());
    }
  } catch (const Error& error) {
    if (stripe.pause == kLeastStripePause) {
      log_info(concat("a data connection failed: ", error.what()));
    }
  }
  stripe.dialer.reset();
  --dialing_;
  return true;
}

bool Stripes::dial() {
  if (bytes_ < kFromBytes) return false;
  const std::size_t buffer_bytes = transport_.tuning().buffer_bytes;
  if (std::exchange(buffer_bytes_, buffer_bytes) != buffer_bytes) retire_all();
  while (stripes_.size() < wanted() && transport_.reserve_connection()) stripes_.emplace_back();
  bool moved = false;
  for (std::size_t index = 0; connected_ != stripes_.size() && index < stripes_.size(); ++index) {
    if (stripes_[index].connection == nullptr) moved |= dial(stripes_[index], index);
  }
  return moved;
}

void Stripes::choose(TcpConnection& notes, Clock::time_point now) {
  chosen_.clear();
  for (Stripe& stripe : stripes_) {
    if (stripe.connection != nullptr && chosen_.size() < wanted()) chosen_.push_back(&stripe);
  }
  if (chosen_.empty()) {
    if (std::exchange(fallback_.connection, &notes) != &notes) fallback_.rate_estimator = {};
    chosen_.push_back(&fallback_);
  }
  bool has_waited = false;
  for (Stripe* stripe : chosen_) {
    TcpConnection& connection = *stripe->connection;
    stripe->is_loaded = connection.is_lent();
    if (stripe->is_loaded) continue;
    RateEstimator& estimator = stripe->rate_estimator;
    const std::size_t held = connection.held();
    const bool at_rest = estimator.backlog() == 0 && &connection != &notes;
    estimator.observe(now, connection.written() + held,
                      at_rest ? 0 : connection.unacknowledged() + held);
    account(connection);
    const std::uint64_t arrived = estimator.arrived_of(connection.written() + held);
    const Clock::duration lag = connection.lag(arrived, now) - estimator.round_trip();
    // A peer that is slow to read would only get slower.
    has_waited = has_waited || (compressor_.heeds(lag) && !connection.was_held_by_reader());
  }
  compressor_.on_look(has_waited);
  last_look_ = now;
}

void Stripes::on_pass(bool moved) { compressor_.on_pass(transport_.now(), moved); }

void Stripes::account(TcpConnection& connection) {
  if (connection.is_lent()) return;
  const auto [saved_bytes, time] = connection.take_coding();
  compressor_.on_coded(saved_bytes, time / (1 + transport_.threads().helpers()));
}

// With all data dealt, how long the last of it takes says whether to code the next.
void Stripes::watch_lag(TcpConnection& notes) {
  bool is_under_way = false;
  for (const Stripe* stripe : chosen_) {
    if (stripe->connection == nullptr) continue;
    account(*stripe->connection);
    is_under_way |= stripe->connection->has_pieces();
  }
  if (!is_under_way) {
    chosen_.clear();
  } else if (compressor_.is_automatic() && transport_.now() - last_look_ > kLagPause) {
    choose(notes, Clock::now());
  }
}

// Gives the connection the next `bytes`. Returns about how many that makes on the wire.
std::size_t Stripes::load(Stripe& stripe, std::size_t bytes, Clock::time_point now) {
  TcpConnection& connection = *stripe.connection;
  Piece& rest = waiting_.front();
  const Piece piece{rest.message, rest.offset, rest.data.first(bytes)};
  rest.offset += bytes;
  rest.data = rest.data.subspan(bytes);
  if (rest.data.empty()) waiting_.pop_front();

  // What is sent again may start anywhere. Code lands out of order, and NCCL's kernels may be
  // polling the place for words of 8 bytes.
  const auto estimate = piece.offset % 8 == 0
                            ? compressor_.choose(piece.data, connection.is_encrypted())
                            : std::nullopt;
  connection.start(piece, estimate ? std::optional(estimate->width) : std::nullopt, now);
  stripe.is_loaded = bytes >= TcpConnection::kBulkBytes;
  connection.send();
  if (estimate) bytes = static_cast<std::size_t>(estimate->ratio * static_cast<double>(bytes));
  stripe.rate_estimator.add(bytes + sizeof(Frame));
  return bytes;
}

bool Stripes::deal(TcpConnection& notes) {
  if (waiting_.empty()) {
    watch_lag(notes);
    return was_backlogged_ = false;
  }
  const Clock::time_point now = Clock::now();
  if (was_backlogged_ && now - last_deal_ < kDealPause) return false;
  choose(notes, now);

  std::size_t dealt = 0;
  bool is_full = false;
  const bool has_helpers = transport_.threads().helpers() != 0;
  while (!waiting_.empty() && dealt < kMiB * (1 + transport_.threads().helpers())) {
    const std::size_t left = waiting_.front().data.size();
    const auto size_for = [&](const Stripe& stripe) {
      const std::size_t usual = stripe.rate_estimator.piece_bytes();
      return left < usual + (usual / 4) ? left : usual;
    };
    const auto is_blocked = [](const Stripe& stripe) {
      return !stripe.is_loaded && !stripe.connection->idle();
    };
    // Where the CPU is the limit, the first connection to seem quickest would get everything, and
    // so only one helper would work.
    const auto is_free = [&](const Stripe& stripe) {
      return has_helpers && !stripe.is_loaded &&
             stripe.rate_estimator.backlog() <= stripe.rate_estimator.piece_bytes();
    };
    // A full connection still competes: waiting for it may beat using a slow one.
    Stripe& best = **std::ranges::min_element(chosen_, {}, [&](const Stripe* stripe) {
      return std::tuple(is_blocked(*stripe), !is_free(*stripe),
                        stripe->rate_estimator.seconds_to_deliver(size_for(*stripe)));
    });
    is_full = best.rate_estimator.full() || is_blocked(best);
    if (is_full || best.is_loaded) break;
    dealt += load(best, size_for(best), now);
  }
  if (was_backlogged_ && dialing_ == 0 && transport_.tuning().connections == 0) {
    growth_.observe(now - last_deal_, dealt);
  }
  was_backlogged_ = is_full;
  last_deal_ = now;
  return dealt != 0;
}

}  // namespace accl::transport
