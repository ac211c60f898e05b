#include "transport/tcp/spares.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "transport/tcp/tcp_transport.h"

namespace accl::transport {
namespace {

constexpr auto kLeastOfferPause = std::chrono::milliseconds(10);
constexpr auto kMostOfferPause = std::chrono::milliseconds(2000);
// For a peer whose host answers, and whose process does not.
constexpr auto kLongestOffer = std::chrono::seconds(30);
constexpr auto kSweepEvery = std::chrono::seconds(1);

enum class News : std::uint8_t { kNone, kBytes, kClosed, kBroken };

News look_at(Socket& socket) {
  if (!socket.readable) return News::kNone;
  char byte = 0;
  const ssize_t count = recv(socket.fd(), &byte, 1, MSG_PEEK);
  if (count >= 0) return count == 0 ? News::kClosed : News::kBytes;
  if (errno != EAGAIN) return News::kBroken;
  socket.readable = false;
  return News::kNone;
}

}  // namespace

void Spares::offer(PeerId peer, const Contact& contact) { offers_[peer].contact = contact; }

void Spares::expect(PeerId peer, const Contact& contact) {
  stocks_[contact.secret.words].peer = peer;
}

void Spares::keep(Accepted accepted) {
  Stock& stock = stocks_[accepted.callers_token.words];
  stock.peer = accepted.hello.sender;
  *stock.spare = {.socket = std::move(accepted.socket)};
}

std::shared_ptr<Spare> Spares::find(const Contact& contact) const {
  const auto stock = stocks_.find(contact.secret.words);
  if (stock == stocks_.end()) return nullptr;
  const auto offer = offers_.find(stock->second.peer);
  return offer != offers_.end() && offer->second.has_got_through ? nullptr : stock->second.spare;
}

bool Spares::dial(PeerId peer, Offer& offer, Clock::time_point now) {
  if (!offer.dialer) {
    if (now < offer.dialed_at + offer.pause) return true;
    offer.dialed_at = now;
    offer.pause = std::clamp<Clock::duration>(2 * offer.pause, kLeastOfferPause, kMostOfferPause);
    Credentials credentials = transport_.hello(offer.contact, {});
    credentials.is_spare = true;
    offer.dialer.emplace(transport_.poller(), transport_.direct_routes_to(offer.contact),
                         offer.contact.port, std::move(credentials));
  }
  try {
    offer.socket = offer.dialer->progress();
    if (offer.socket) {
      probe_when_idle(*offer.socket, TcpTransport::kNatProbeSeconds);
      offer.has_got_through = true;
      offer.pause = kLeastOfferPause;
    } else if (offer.dialer->silence() < Dialer::kTimeout &&
               now - offer.dialed_at < kLongestOffer) {
      return true;
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a link that needs the peer says why.
  }
  offer.dialer.reset();
  return offer.socket || transport_.knows(peer);
}

bool Spares::progress(Acceptor& acceptor) {
  if (offers_.empty() && stocks_.empty()) return false;
  const Clock::time_point now = Clock::now();
  bool moved = false;
  for (auto entry = offers_.begin(); entry != offers_.end();) {
    auto& [peer, offer] = *entry;
    if (const News news = offer.socket ? look_at(*offer.socket) : News::kNone;
        news != News::kNone) {
      if (news == News::kBytes) {
        acceptor.answer(std::move(offer.socket));
        offer.pause = {};
      }
      offer.socket.reset();
      moved = true;
    }
    entry = offer.socket || dial(peer, offer, now) ? std::next(entry) : offers_.erase(entry);
  }
  for (auto& [token, stock] : stocks_) {
    Spare& spare = *stock.spare;
    if (const News news = spare.socket ? look_at(*spare.socket) : News::kNone;
        news != News::kNone) {
      spare = {.was_closed = news == News::kClosed};
      moved = true;
    }
  }
  if (now >= next_sweep_) {
    next_sweep_ = now + kSweepEvery;
    std::erase_if(stocks_, [&](const auto& entry) {
      return !entry.second.spare->socket && !transport_.knows(entry.second.peer);
    });
  }
  return moved;
}

}  // namespace accl::transport
