#include "transport/tcp/reconnector.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "transport/tcp/tcp_transport.h"

namespace accl::transport {
namespace {

using std::chrono::milliseconds;

// For a peer that has never been reached, which is more likely a wrong setting than an outage.
constexpr auto kConnectTime = std::chrono::seconds(20);
// For one that has been reached, but is no longer in any of this rank's groups.
constexpr auto kStrangerTime = std::chrono::seconds(60);
// A firewall that resets connections for a moment refuses new ones too, just as a dead peer does.
constexpr auto kRefusalTime = milliseconds(500);
// A dead process's container soon vanishes, and refuses no more. But a proxy closes connections
// too, so after a close or a refusal the peer has this long to show that it lives.
constexpr auto kClosedTime = milliseconds(1200);
// How long the other routes get once the likeliest has refused us.
constexpr auto kSecondThoughtsTime = milliseconds(1300);
constexpr auto kLeastPause = milliseconds(2);
constexpr auto kPauseAfterRefusal = milliseconds(100);
constexpr auto kMostPause = milliseconds(500);
// A longer gap between two looks means that this process was stopped.
constexpr auto kLongestStep = milliseconds(250);
constexpr int kMostDoublings = 4;

std::string describe_unreachable(std::string_view tried) {
  return concat("cannot be reached (", tried,
                "); if it is running, see NCCL_SOCKET_IFNAME and ACCL_PORT_RANGE");
}

}  // namespace

const Contact* Reconnector::contact() {
  if (!contact_ || contact_->addresses.empty()) contact_ = transport_.contact(peer_);
  return contact_ ? &*contact_ : nullptr;
}

void Reconnector::learn(Contact contact) {
  contact.secret = transport_.token_of(peer_);
  if (!contact_ || contact_->addresses.empty()) contact_ = std::move(contact);
}

TcpPurpose Reconnector::next_purpose(bool is_for_data) {
  serial_ = (serial_ + 1) % TcpPurpose::kSerials;
  return {.serial = serial_, .is_for_data = is_for_data};
}

void Reconnector::on_connected() { closed_at_.reset(); }

void Reconnector::on_up(const TcpConnection& connection) {
  if (connection.far_address()) last_address_ = connection.far_address();
  was_ever_up_ = true;
  dialer_.reset();
}

void Reconnector::on_down(const std::string& why) {
  outage_ = {.cause = why};
  if (closed_at_ && outage_.last_look - *closed_at_ > kClosedTime) closed_at_.reset();
}

void Reconnector::dial() {
  dialed_at_ = Clock::now();
  outage_.dialed = outage_.lasted;
  pause_ = std::clamp<Clock::duration>(2 * pause_, kLeastPause,
                                       outage_.was_last_refused ? kPauseAfterRefusal : kMostPause);
  if (!was_ever_up_) contact_.reset();  // Its groups may have been closed meanwhile.
  std::vector<Route> routes;
  if (contact() != nullptr) routes = transport_.routes_to(*contact_);
  if (contact() == nullptr || (was_ever_up_ && routes.empty())) {
    outage_.tried = "it has no address that this host can use, and has not called again";
    return;
  }
  const auto others = std::ranges::stable_partition(routes, [&](const Route& route) {
    return last_address_ && route.to.same_host_as(*last_address_);
  });
  dials_last_address_ = others.size() != routes.size();
  purpose_ = next_purpose(false);
  dialer_.emplace(transport_.poller(), routes, contact_->port,
                  transport_.hello(*contact_, purpose_));
}

bool Reconnector::is_in_vain() const {
  if (!dialer_->refused()) return dialer_->silence() >= Dialer::kTimeout;
  return dials_last_address_ || dialer_->silence() >= kSecondThoughtsTime;
}

void Reconnector::on_failed_dial(std::string tried) {
  outage_.tried = std::move(tried);
  outage_.was_last_refused = dialer_->refused();
  if (dialer_->refused() && !outage_.refused_since) outage_.refused_since = outage_.dialed;
  dialer_.reset();
}

std::unique_ptr<Socket> Reconnector::progress(bool needed) {
  const Clock::time_point now = Clock::now();
  const auto step =
      std::min<Clock::duration>(now - std::exchange(outage_.last_look, now), kLongestStep);
  outage_.lasted += step;
  if (needed && !(dialer_ && dialer_->reached())) outage_.in_vain += step;

  // A host that has answered may have a frozen rank behind it, or a path that has broken since.
  if (dialer_ && dialer_->reached() &&
      outage_.lasted - outage_.dialed > Dialer::kTimeout * (1 << outage_.unanswered_dials)) {
    outage_.unanswered_dials = std::min(outage_.unanswered_dials + 1, kMostDoublings);
    dialer_.reset();
  }
  if (!dialer_ && now - dialed_at_ >= pause_) dial();
  if (!dialer_) return nullptr;
  try {
    if (std::unique_ptr<Socket> socket = dialer_->progress()) {
      log_info(concat(was_ever_up_ ? "reconnected to " : "connected to ", dialer_->route().text(),
                      socket->is_encrypted() ? ", with TLS 1.3" : ""));
      transport_.on_connected(peer_, *socket);
      return socket;
    }
    if (is_in_vain()) on_failed_dial(dialer_->report());
  } catch (const Error& error) {
    if (needed && error.code() == ErrorCode::kSystem) transport_.report(error);
    on_failed_dial(error.what());
  }
  return nullptr;
}

// Silence may be a link that will come back. Only a call that needs the peer limits the wait for
// that, so the notes that a stall sets off cannot turn the stall into a loss.
std::string Reconnector::loss() const {
  const bool is_refused = outage_.was_last_refused && !dialer_;
  const Clock::duration since_refusal =
      outage_.lasted - outage_.refused_since.value_or(outage_.lasted);
  const bool stays_refused = is_refused && since_refusal >= kRefusalTime;
  if (!was_ever_up_) {
    if (!contact_) return "is in none of this rank's groups";
    const bool is_hopeless = stays_refused || (has_failed() && outage_.in_vain >= kConnectTime);
    return is_hopeless ? "has died or " + describe_unreachable(outage_.tried) : "";
  }
  const bool has_vanished = closed_at_ ? is_refused || outage_.lasted >= kClosedTime
                                       : dials_last_address_ && since_refusal >= kClosedTime &&
                                             !(dialer_ && dialer_->reached());
  if (stays_refused || has_vanished ||
      (outage_.lasted >= kStrangerTime && !transport_.contact(peer_))) {
    return concat("has died or lost its connection (", outage_.cause,
                  is_refused ? "), and refuses a new one" : ")");
  }
  return {};
}

std::string Reconnector::obstacle() const {
  if (dialer_ ? dialer_->reached() : !has_failed()) return {};
  const std::string tried = has_failed() ? outage_.tried : dialer_->report();
  if (!was_ever_up_) return describe_unreachable(tried);
  return concat("has lost its connection (", outage_.cause, "), and is cut off (", tried, ")");
}

}  // namespace accl::transport
