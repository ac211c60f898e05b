#include "runtime/bootstrap/lobby.h"

#include <algorithm>
#include <set>
#include <utility>

namespace accl::runtime {
namespace {

constexpr std::size_t kMostRequestBytes = 128 * kKiB;
// How long a caller whose connection was reset keeps its place.
constexpr auto kRedialTime = std::chrono::seconds(2);

WireWriter acceptance() {
  WireWriter body;
  body.put(std::uint32_t{0});
  return body;
}

WireWriter refusal(const Error& error) {
  return make_record(WireWriter().put(std::uint32_t{1}).put_error(error));
}

std::string describe_newcomer(const LobbyRequest& request) {
  return concat("a newcomer (", request.process, ")");
}

// Why the member's group cannot take the newcomer. `claimed` has the ranks that others asked for.
std::string objection(const LobbyRequest& newcomer, const LobbyRequest& member,
                      std::set<int>& claimed) {
  if (newcomer.settings != member.settings) {
    return concat("has ", newcomer.settings, ", and the group has ", member.settings,
                  "; settings that shape plans must be the same on all ranks");
  }
  if (newcomer.secret_checksum != member.secret_checksum) {
    return "does not have the group's secret; give all ranks the same ACCL_SECRET";
  }
  if (member.kind != LobbyRequest::Kind::kAdmit) return {};
  const Invitation& invitation = member.invitation;
  const std::string growth =
      concat(", and the group grows from ", invitation.members(), " ranks to ", invitation.size());
  if (newcomer.size != 0 && newcomer.size != invitation.size()) {
    return concat("expects ", newcomer.size, " ranks", growth);
  }
  if (newcomer.rank == 0) return {};
  if (newcomer.rank < invitation.members() || newcomer.rank >= invitation.size()) {
    return concat("asks to be rank ", newcomer.rank, growth);
  }
  if (claimed.insert(newcomer.rank).second) return {};
  return concat("asks to be rank ", newcomer.rank, ", as another already has");
}

}  // namespace

void Lobby::admit(transport::Accepted accepted, bool is_remote) {
  auto client = std::ranges::find(clients_, accepted.hello.sender, &Client::number);
  if (client == clients_.end())
    client = clients_.insert(client, {accepted.hello.sender, is_remote});
  if (client->socket) transport::reset_on_close(*client->socket);
  client->socket = std::move(accepted.socket);
  client->reader.emplace(kMostRequestBytes);
  client->sent = 0;
}

// A caller that dies has nothing unread, so its kernel closes and does not reset.
void Lobby::hang_up(Client& client, const Error& error, Clock::time_point now) {
  client.socket.reset();
  client.was_reset = client.is_remote && error.what() != transport::kClosedByPeer;
  client.gone_at = client.was_reset ? now + kRedialTime : now;
}

void Lobby::hear(Client& client, Clock::time_point now) {
  if (!client.socket) return;
  try {
    if (client.reader && !client.reader->read(*client.socket)) return;
    std::byte unexpected{};
    transport::receive_some(*client.socket, {&unexpected, 1});
  } catch (const Error& error) {
    hang_up(client, error, now);
    return;
  }
  const std::optional<RecordReader> whole = std::exchange(client.reader, {});
  if (!whole || client.request || client.answer) return;
  try {
    WireReader reader(whole->record());
    client.request = LobbyRequest::read(reader);
    client.deadline = now + client.request->wait;
    client.is_expected = client.request->rank != 0;
  } catch (const Error& error) {
    client.answer = refusal(error);
  }
}

void Lobby::deliver(Client& client, Clock::time_point now) {
  if (!client.socket || client.reader || !client.answer) return;
  try {
    while (const std::size_t more =
               transport::send_some(*client.socket, client.answer->bytes().subspan(client.sent))) {
      client.sent += more;
    }
  } catch (const Error& error) {
    hang_up(client, error, now);
  }
}

std::vector<Lobby::Client*> Lobby::newcomers() {
  std::vector<Client*> waiting;
  for (Client& client : clients_) {
    if (client.socket && client.request && !client.answer &&
        client.request->kind == LobbyRequest::Kind::kJoin) {
      waiting.push_back(&client);
    }
  }
  return waiting;
}

void Lobby::turn_away(Client& newcomer, const Error& error) {
  newcomer.answer = refusal(error);
  if (newcomer.is_expected) loss_ = error;
}

// Returns the newcomers that the member's group can take.
std::vector<Lobby::Client*> Lobby::screen(const LobbyRequest& member) {
  std::vector<Client*> fit;
  std::set<int> claimed;
  for (Client* newcomer : newcomers()) {
    const LobbyRequest& request = *newcomer->request;
    newcomer->is_expected |= member.kind == LobbyRequest::Kind::kAdmit;
    if (!request.failure.empty()) continue;
    if (const std::string why = objection(request, member, claimed); !why.empty()) {
      turn_away(*newcomer, {ErrorCode::kMismatch, concat(describe_newcomer(request), " ", why)});
    } else {
      newcomer->is_expected = true;
      fit.push_back(newcomer);
    }
  }
  return fit;
}

// Those that ask for a rank get it. The rest fill the other places, in the order of their coming.
void Lobby::invite(const Invitation& invitation, const std::vector<Client*>& waiting) {
  std::vector<Client*> places(invitation.size());
  for (Client* newcomer : waiting) places[newcomer->request->rank] = newcomer;
  auto next = waiting.begin();
  for (int rank = invitation.members(); rank < invitation.size(); ++rank) {
    while (places[rank] == nullptr) {
      Client* newcomer = *next++;
      if (newcomer->request->rank == 0) places[rank] = newcomer;
    }
    WireWriter body = acceptance();
    invitation.write(body.put(rank));
    places[rank]->answer = make_record(body);
    places[rank]->attempt = invitation.attempt;
    places[rank]->rank = rank;
  }
}

void Lobby::serve(Client& member, const Sessions& sessions, Clock::time_point now) {
  const LobbyRequest& request = *member.request;
  if (request.kind == LobbyRequest::Kind::kClose) {
    is_closed_ = true;
    member.answer = make_record(acceptance());
    return;
  }
  const std::vector<Client*> waiting = screen(request);
  const int count = request.invitation.size() - request.invitation.members();
  if (request.kind == LobbyRequest::Kind::kCount) {
    member.answer = make_record(acceptance().put(static_cast<int>(waiting.size())));
  } else if (std::ssize(waiting) >= count) {
    sessions.open(request.invitation.attempt);
    invite(request.invitation, waiting);
    member.attempt = request.invitation.attempt;
    member.answer = make_record(acceptance());
  } else if (loss_) {
    member.answer = refusal(*loss_);
  } else if (now >= member.deadline) {
    member.answer =
        refusal({ErrorCode::kTimeout,
                 concat("timed out after ", to_seconds(request.wait), " s: ", waiting.size(),
                        " of ", count, " newcomers have called join")});
  }
  if (member.answer) loss_.reset();
}

void Lobby::on_gone(const Client& client, const Sessions& sessions) {
  if (!client.request) return;
  if (client.request->kind != LobbyRequest::Kind::kJoin) {
    if (client.attempt == 0 || client.was_reset) return;
    sessions.fail(client.attempt, {ErrorCode::kPeerLost,
                                   concat("the member that invited the newcomers (",
                                          client.request->process, ") has died or given up")});
    return;
  }
  const std::string text = describe_newcomer(*client.request) + " has died or given up";
  // One that has its invitation does not call again after a reset.
  if (client.rank != 0 && !client.was_reset) {
    sessions.fail(client.attempt, {ErrorCode::kPeerLost, text, {client.rank}});
  } else if (!client.answer && client.is_expected) {
    loss_.emplace(ErrorCode::kPeerLost, text);
  }
}

void Lobby::advance(const Sessions& sessions) {
  const Clock::time_point now = Clock::now();
  for (Client& client : clients_) hear(client, now);
  clients_.remove_if([&](const Client& client) {
    if (client.socket || now < client.gone_at) return false;
    on_gone(client, sessions);
    return true;
  });
  for (Client& client : clients_) {
    if (client.socket && client.request && !client.answer &&
        client.request->kind != LobbyRequest::Kind::kJoin) {
      serve(client, sessions, now);
    }
  }
  for (Client* newcomer : newcomers()) {
    const LobbyRequest& request = *newcomer->request;
    if (is_closed_) {
      turn_away(*newcomer, {ErrorCode::kPeerLost,
                            "the group has grown without this process, and its id is used up"});
    } else if (!request.failure.empty()) {
      turn_away(*newcomer, {ErrorCode::kPeerLost, concat(describe_newcomer(request),
                                                         " cannot start: ", request.failure)});
    } else if (now >= newcomer->deadline) {
      turn_away(*newcomer, {ErrorCode::kTimeout,
                            concat(describe_newcomer(request), " timed out after ",
                                   to_seconds(request.wait), " s: no group has admitted it")});
    }
  }
  for (Client& client : clients_) deliver(client, now);
}

}  // namespace accl::runtime
