#include "runtime/diagnose/status_server.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "base/token.h"
#include "runtime/diagnose/monitor.h"
#include "runtime/diagnose/watchdog.h"
#include "transport/socket/local_socket.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kMostClients = 8;
constexpr auto kClientTime = std::chrono::seconds(10);
constexpr std::size_t kRecordPieceBytes = 16 * kKiB;
constexpr std::size_t kMostRecordBytes = 16 * kMiB;

}  // namespace

StatusServer::StatusServer(Monitor& monitor)
    : monitor_(monitor),
      listener_(transport::listen_locally(kNamePrefix | (Token::random().words[0] >> 32),
                                          transport::Framing::kStream)) {}

void StatusServer::tick(Clock::time_point now) {
  accept_clients(now);
  std::erase_if(clients_, [&](Client& client) { return !serve(client, now); });
}

void StatusServer::accept_clients(Clock::time_point now) {
  try {
    while (listener_ && clients_.size() < kMostClients) {
      Fd socket = transport::accept_next(listener_.get());
      if (!socket) return;
      clients_.push_back({std::move(socket), now + kClientTime});
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): no descriptor is free, so it waits.
  }
}

bool StatusServer::serve(Client& client, Clock::time_point now) {
  char wish = 0;
  const ssize_t got = recv(client.socket.get(), &wish, 1, 0);
  if (got == 0 || (got < 0 && errno != EAGAIN) || now > client.deadline) return false;
  if (client.wish == 0 && wish != 0) {
    client.wish = wish;
    client.unsent = monitor_.brief_record();
    if (wish == kWholeJob) ask_other_hosts();
  }
  if (client.unsent.empty()) return true;
  const ssize_t sent =
      send(client.socket.get(), client.unsent.data(), client.unsent.size(), MSG_NOSIGNAL);
  if (sent > 0) client.unsent.erase(0, sent);
  return sent >= 0 || errno == EAGAIN;
}

void StatusServer::ask_other_hosts() {
  std::vector<Watchdog*> groups = monitor_.groups();
  std::erase_if(groups, [](const Watchdog* group) { return !group->is_working(); });
  // The answer will never come through a group that has since ended.
  std::erase_if(awaited_, [&](const auto& entry) {
    return std::ranges::none_of(
        groups, [&](const Watchdog* group) { return group->members().id() == entry.second.group; });
  });
  for (const Watchdog* group : groups) {
    const Membership& members = group->members();
    for (int rank = 0; rank < members.size(); ++rank) {
      if (members.is_local(rank) || members.has_departed(rank)) continue;
      if (awaited_.try_emplace(members.info(rank).worker, Awaited{members.id()}).second) {
        group->control().send_note(rank, start_note(Note::kAskRecord));
      }
    }
  }
}

void StatusServer::on_note(Note kind, const Membership& members, const ControlPlane& control,
                           int from, WireReader& reader) {
  if (kind == Note::kAskRecord) {
    const std::string record = monitor_.brief_record();
    for (std::size_t at = 0; at < record.size(); at += kRecordPieceBytes) {
      control.send_note(from,
                        start_note(Note::kRecordPiece)
                            .put_text(std::string_view(record).substr(at, kRecordPieceBytes)));
    }
    return;
  }
  const auto awaited = awaited_.find(members.info(from).worker);
  if (awaited == awaited_.end() || awaited->second.group != members.id()) return;
  std::string& record = awaited->second.record;
  record += reader.get_text();
  if (!record.ends_with('\n') && record.size() < kMostRecordBytes) return;
  for (Client& client : clients_) {
    if (client.wish == kWholeJob) client.unsent += record;
  }
  awaited_.erase(awaited);
}

}  // namespace accl::runtime
