#include "runtime/bootstrap/session.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "accl/tuning.h"
#include "base/host.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kMostEntryBytes = (64 * kKiB) + Profile::kMostBytes;
constexpr auto kDeliveryTime = std::chrono::seconds(60);
// How long a rank that has been sent its answer has to hang up, or to call again for it.
constexpr auto kReturnTime = std::chrono::milliseconds(500);

bool is_from_this_process(const transport::Socket& local) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(local.fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.pid == getpid();
}

}  // namespace

void Session::on_own_error(const Error& error) {
  on_error({error.code(),
            concat("rank ", roster_.shown(keeper()), " (host ", host_name(), ") ", error.what()),
            {static_cast<int>(keeper())}});
}

bool Session::takes(const transport::Hello& hello, bool is_remote) const {
  return stage_ == Stage::kGathering ||
         (stage_ == Stage::kAnsweringOthers && is_remote &&
          std::ranges::count(clients_, hello.sender, &Client::number) != 0);
}

void Session::admit(transport::Accepted accepted, bool is_remote) {
  auto client = std::ranges::find(clients_, accepted.hello.sender, &Client::number);
  if (!is_remote || client == clients_.end()) {
    client = clients_.insert(clients_.end(), {accepted.hello.sender, is_remote});
  }
  if (accepted.is_translated) roster_.on_translated();
  if (client->socket) transport::reset_on_close(*client->socket);
  client->socket = std::move(accepted.socket);
  client->reader.emplace(kMostEntryBytes);
  client->sent = 0;
  client->is_own = !is_remote && is_from_this_process(*client->socket);
}

bool Session::advance() {
  if (stage_ == Stage::kOver || !(stage_ == Stage::kGathering ? gather() : answer())) return false;
  stage_ = static_cast<Stage>(static_cast<int>(stage_) + 1);
  stage_began_ = last_work_ = Clock::now();
  return true;
}

bool Session::gather() {
  clients_.remove_if([&](Client& client) { return !hear(client); });
  for (Client& client : clients_) send_terms(client);
  const bool is_closed = roster_.is_closed(Clock::now());
  if (!answer_ && (is_closed || roster_.has_failed())) answer_ = make_record(roster_.answer());
  if (is_closed) {
    clients_.remove_if([](const Client& client) { return !client.rank; });
  } else if (answer_) {
    // A failed session stays open for ranks yet to come. Those that are here need not wait for
    // them.
    clients_.remove_if(
        [&](Client& one) { return one.rank.value_or(keeper()) != keeper() && deliver(one); });
  }
  return is_closed;
}

// Returns whether the client is still there, or may come back.
bool Session::hear(Client& client) {
  if (!client.socket) return true;
  try {
    if (client.reader && client.reader->read(*client.socket)) {
      if (client.rank) {
        roster_.renew(*client.rank, client.reader->record());
      } else {
        client.rank = roster_.enter(client.reader->record(), client.is_own);
        if (client.is_own && client.rank && roster_.is_in_range(*client.rank)) {
          own_rank_ = std::min(own_rank_.value_or(*client.rank), *client.rank);
        }
      }
      client.reader.reset();
    }
    std::byte unexpected{};
    return client.reader || transport::receive_some(*client.socket, {&unexpected, 1}) == 0;
  } catch (const Error& error) {
    // A rank that dies here has nothing unread, so its kernel closes and does not reset.
    client.socket.reset();
    if (!client.rank) return false;
    if (client.is_remote && error.what() != transport::kClosedByPeer) return true;
    // Later on, ranks hang up because they have their answer.
    if (stage_ == Stage::kGathering) roster_.on_gone(*client.rank);
    return false;
  }
}

void Session::send_terms(Client& client) {
  if (!client.socket || client.reader || !client.rank) return;
  const std::optional<WireWriter> terms = roster_.terms_for(*client.rank);
  try {
    // The connection's buffer is empty, so they go whole or not at all.
    if (terms && transport::send_some(*client.socket, make_record(*terms).bytes()) != 0) {
      client.reader.emplace(kMostEntryBytes);
    }
  } catch (const Error&) {
    client.socket.reset();
    if (!client.is_remote) roster_.on_gone(*client.rank);
  }
}

bool Session::answer() {
  const auto is_due = [&](const Client& one) {
    return (one.rank == keeper()) == (stage_ == Stage::kAnsweringKeeper);
  };
  // One that has not answered the terms has most likely caused the failure, and is not waited for.
  const auto is_under_way = [&](const Client& one) {
    return is_due(one) && one.socket && !one.has_had(answer_->bytes().size()) &&
           !(one.reader && roster_.has_failed());
  };
  const Clock::time_point now = Clock::now();
  if (std::ranges::any_of(clients_, is_under_way)) last_work_ = now;
  clients_.remove_if([&](Client& one) { return is_due(one) && deliver(one); });
  return std::ranges::none_of(clients_, is_due) ||
         now > std::min(stage_began_ + kDeliveryTime, last_work_ + kReturnTime);
}

// Returns whether there is nothing more to do for the client.
bool Session::deliver(Client& client) {
  const std::span<const std::byte> record = answer_->bytes();
  const bool may_return = client.is_remote && stage_ != Stage::kAnsweringKeeper;
  if (!hear(client)) return true;
  try {
    while (client.socket && !client.reader && !client.has_had(record.size())) {
      const std::size_t more = transport::send_some(*client.socket, record.subspan(client.sent));
      if (more == 0) break;
      client.sent += more;
    }
  } catch (const Error&) {
    client.socket.reset();
  }
  return !may_return && (!client.socket || client.has_had(record.size()));
}

}  // namespace accl::runtime
