#include "connection_manager.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "base/host.h"
#include "base/log.h"
#include "base/settings.h"
#include "transport/socket/announce.h"
#include "worker_pool.h"

namespace accl::plugin {
namespace {

constexpr auto kDefaultTimeout = std::chrono::minutes(10);
// A longer gap between ticks means that this process was stopped, which is not the peers' fault.
constexpr auto kLongestTick = std::chrono::milliseconds(200);

std::string own_name() {
  constexpr std::size_t kMostLetters = 256;
  return concat("the peer (host ", host_name().substr(0, kMostLetters), ", pid ", getpid(), ")");
}

// NCCL does not say how many ranks a host has. Most have one for each GPU.
int count_gpus() {
  std::error_code error;
  const std::filesystem::directory_iterator gpus("/proc/driver/nvidia/gpus", error);
  return std::max(1, static_cast<int>(std::distance(begin(gpus), end(gpus))));
}

}  // namespace

ConnectionManager::ConnectionManager(transport::Poller& poller)
    : id_(Token::random().words[0] | 1U),
      name_(own_name()),
      timeout_(duration_setting("ACCL_TIMEOUT").value_or(kDefaultTimeout)),
      network_(poller, id_, Token::random(), [this](transport::PeerId peer) {
        const auto found = contacts_.find(peer);
        return found == contacts_.end() ? std::nullopt : std::optional(found->second);
      }) {
  network_.threads().limit_to(spare_cores(count_gpus() * kWorkers));
  network_.listen(transport::Reach::kNetwork);
  log_info(concat("the NCCL plugin listens on port ", network_.contact().port, ", with ",
                  network_.describe()));
}

Handle ConnectionManager::listen(Listener& listener) {
  listener.number = ++last_listener_;
  Handle handle{.worker = id_, .listener = listener.number, .contact = network_.contact()};
  listeners_[listener.number] = &listener;
  return handle;
}

void ConnectionManager::close(Listener& listener) {
  listeners_.erase(listener.number);
  for (const auto& receiver : listener.pending) close(*receiver);
}

Receiver* ConnectionManager::admit(std::uint64_t listener, std::uint64_t far_number) {
  const auto found = listeners_.find(listener);
  if (found == listeners_.end()) return nullptr;
  found->second->pending.push_back(std::make_unique<Receiver>(far_number));
  found->second->has_news = true;
  return found->second->pending.back().get();
}

Peer& ConnectionManager::add(transport::PeerId id, std::unique_ptr<transport::Link> link) {
  // A peer that connects says itself where it listens. Being listed keeps its link from giving it
  // up early.
  contacts_.try_emplace(id);
  const auto admit = [this](auto listener, auto number) { return this->admit(listener, number); };
  return peers_.try_emplace(id, std::move(link), name_, admit).first->second;
}

void ConnectionManager::connect(Sender& sender, const Handle& handle) {
  const char* rank = std::getenv("RANK");  // NCCL does not tell a plugin.
  transport::announce(rank == nullptr || std::string_view(rank) == "0", [&] {
    return "ACCL carries NCCL's traffic between hosts, over " + network_.describe();
  });
  contacts_[handle.worker] = handle.contact;
  const auto found = peers_.find(handle.worker);
  Peer& peer =
      found != peers_.end() ? found->second : add(handle.worker, network_.make_link(handle.worker));
  peer.open(sender, handle.listener);
}

void ConnectionManager::close(Connection& connection) {
  Peer* peer = connection.peer();
  if (peer == nullptr) return;
  peer->close(connection);
  progress(*peer);
}

template <typename Action>
bool ConnectionManager::attempt(Peer& peer, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    peer.lose(error.code(), error.what());
  } catch (const std::exception& error) {
    peer.lose(ErrorCode::kSystem, concat("cannot be served: ", error.what()));
  }
  const auto entry = std::ranges::find(peers_, &peer, [](auto& one) { return &one.second; });
  contacts_.erase(entry->first);
  peers_.erase(entry);
  return true;
}

bool ConnectionManager::accept_links() {
  try {
    return network_.progress([this](auto id, auto link) { add(id, std::move(link)); });
  } catch (const std::exception& error) {
    for (const auto& [number, listener] : listeners_) {
      listener->error.emplace(ErrorCode::kSystem, error.what());
      listener->has_news = true;
    }
    return false;
  }
}

bool ConnectionManager::progress() {
  bool moved = accept_links();
  for (auto entry = peers_.begin(); entry != peers_.end();) {
    Peer& peer = (entry++)->second;
    moved |= attempt(peer, [&] { return peer.progress(); });
  }
  return moved;
}

void ConnectionManager::progress(Peer& peer) {
  accept_links();
  attempt(peer, [&] { return peer.progress(); });
}

void ConnectionManager::tick(Clock::time_point now) {
  const auto elapsed =
      std::min<Clock::duration>(now - std::exchange(last_tick_, now), kLongestTick);
  // NCCL asks for a caller only once that has the handle. Until it calls, it has no link to lose.
  for (const auto& [number, listener] : listeners_) {
    if (!listener->is_awaited) continue;
    listener->waited += elapsed;
    if (listener->waited <= timeout_) continue;
    listener->error.emplace(ErrorCode::kPeerLost,
                            concat("a peer has not connected in ", to_seconds(timeout_),
                                   " s (ACCL_TIMEOUT); it has died, or is frozen or cut off"));
    listener->has_news = true;
  }
  for (auto entry = peers_.begin(); entry != peers_.end();) {
    Peer& peer = (entry++)->second;
    attempt(peer, [&] {
      peer.tick(elapsed, timeout_);
      return false;
    });
  }
}

std::size_t ConnectionManager::bulk_bytes() const {
  std::size_t bytes = 0;
  for (const auto& [id, peer] : peers_) bytes += peer.bulk_bytes();
  return bytes;
}

bool ConnectionManager::delivered() const {
  // With no early end, so that every link asks its peer at once.
  return std::ranges::count(peers_, false,
                            [](const auto& entry) { return entry.second.link().delivered(); }) == 0;
}

}  // namespace accl::plugin
