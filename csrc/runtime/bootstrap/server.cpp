#include "runtime/bootstrap/server.h"

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>
#include <utility>

#include "accl/info.h"
#include "base/host.h"
#include "base/log.h"
#include "base/per_process.h"
#include "base/settings.h"
#include "base/thread.h"
#include "runtime/bootstrap/held_secret.h"
#include "runtime/bootstrap/lobby.h"
#include "runtime/bootstrap/session.h"
#include "transport/socket/acceptor.h"
#include "transport/socket/local_socket.h"

namespace accl::runtime::server {
namespace {

constexpr auto kBusyTick = std::chrono::milliseconds(50);
constexpr auto kIdleTick = std::chrono::milliseconds(1000);

// Listening sockets for one Unix name, or one port.
struct Listener {
  std::string key;  // Sessions that want the same sockets have the same.
  std::uint64_t name = 0;
  std::uint16_t port = 0;
  std::vector<Fd> fds;  // Until the thread takes them: only it may touch what its poller watches.
  std::optional<transport::Acceptor> acceptor;
  std::string refusal;  // Of a caller whose session cannot be told.
};

struct Listing {
  std::shared_ptr<Listener> local;
  std::shared_ptr<Listener> tcp;
  transport::Trust trust;  // For callers at the port.

  // The ranks' tokens cross these connections, so they are encrypted whatever the settings.
  transport::Key key(const Token& token) const { return {token, trust.insisting()}; }
  bool uses(const Listener& listener) const {
    return local.get() == &listener || tcp.get() == &listener;
  }
};

struct OpenSession {
  Token token;
  Listing listing;
  Session session;
  Lobby lobby;
};

class Server {
 public:
  transport::Poller poller;
  std::list<std::shared_ptr<Listener>> listeners;
  std::map<decltype(Token::words), Listing> listings;  // Those that no rank has come to.
  std::list<OpenSession> open_sessions;

  std::shared_ptr<Listener> find(const std::string& key) const {
    const auto found = std::ranges::find(listeners, key, &Listener::key);
    return found == listeners.end() ? nullptr : *found;
  }

  std::shared_ptr<Listener> add(Listener listener) {
    return listeners.emplace_back(std::make_shared<Listener>(std::move(listener)));
  }

  // Null if `port` is taken.
  std::shared_ptr<Listener> listen(std::span<const transport::Address> addresses,
                                   std::uint16_t port) {
    std::string key = concat("tcp ", network_namespace(), " ", port, " ",
                             port == 0 ? setting("ACCL_PORT_RANGE") : "");
    for (const transport::Address& address : addresses) key += concat(" ", address.text());
    if (std::shared_ptr<Listener> known = find(key)) return known;
    transport::TcpListener made = transport::listen_on_tcp(addresses, port);
    return made.fds.empty() ? nullptr
                            : add({.key = key, .port = made.port, .fds = std::move(made.fds)});
  }

  void advance() {
    for (const std::shared_ptr<Listener>& listener : listeners) admit(*listener);
    for (OpenSession& open_session : open_sessions) {
      advance_lobby(open_session);
      while (open_session.session.advance()) {
        open_session.listing.local.reset();
        if (open_session.session.stage() != Session::Stage::kAnsweringOthers)
          open_session.listing.tcp.reset();
        close_unused();
      }
    }
    open_sessions.remove_if([](const OpenSession& one) {
      return one.session.stage() == Session::Stage::kOver || one.lobby.is_closed();
    });
    close_unused();
  }

 private:
  void close_unused() {
    listeners.remove_if([](const auto& listener) { return listener.use_count() == 1; });
  }

  std::optional<transport::Key> key_for(const Listener& listener,
                                        const transport::Claim& claim) const {
    for (const OpenSession& one : open_sessions) {
      if (one.listing.uses(listener) && claim.is_for(one.token) &&
          one.session.takes(claim.hello, listener.port != 0)) {
        return one.listing.key(one.token);
      }
    }
    for (const auto& [words, listing] : listings) {
      if (listing.uses(listener) && claim.is_for({words})) {
        return listing.key({words});
      }
    }
    return {};
  }

  // Only a caller that knows the key may fail the group. With no secret, the token is the key, and
  // an old caller has shown it.
  void on_refusal(Listener& listener, const transport::Key& key,
                  transport::Admission::Refusal refusal, const std::string& text) {
    if (refusal == transport::Admission::Refusal::kNoOpenSsl) {
      log_warning_once(text);
      listener.refusal = text;
      return;
    }
    OpenSession* found = session_for(listener, {.token = key.token});
    if (found == nullptr) return;
    if (refusal == transport::Admission::Refusal::kOldProtocol && !key.trust.has_secret()) {
      found->session.on_error({ErrorCode::kMismatch, text});
      return;
    }
    log_warning_once(text);
    found->session.on_refusal(text);
  }

  void advance_lobby(OpenSession& host) {
    const auto open = [&](std::uint64_t attempt) {
      open_sessions.push_back({token_of_attempt(host.token, attempt), host.listing});
    };
    const auto fail = [&](std::uint64_t attempt, const Error& error) {
      for (OpenSession& one : open_sessions) {
        if (one.token == token_of_attempt(host.token, attempt) &&
            one.session.stage() == Session::Stage::kGathering) {
          one.session.on_error(error);
        }
      }
    };
    host.lobby.advance({open, fail});
  }

  // The session that takes this caller, if any. The first caller starts it.
  OpenSession* session_for(const Listener& listener, const transport::Hello& hello) {
    const auto listed = listings.find(hello.token.words);
    if (listed != listings.end() && listed->second.uses(listener)) {
      open_sessions.push_back({hello.token, std::move(listed->second)});
      listings.erase(listed);
    }
    const auto found = std::ranges::find_if(open_sessions, [&](const OpenSession& one) {
      return one.token == hello.token && one.listing.uses(listener) &&
             one.session.takes(hello, listener.port != 0);
    });
    return found == open_sessions.end() ? nullptr : &*found;
  }

  void admit(Listener& listener) {
    try {
      if (!listener.acceptor) {
        listener.acceptor.emplace(
            poller,
            transport::Admission{std::bind_front(&Server::key_for, this, std::cref(listener)),
                                 std::bind_front(&Server::on_refusal, this, std::ref(listener))});
        for (Fd& fd : std::exchange(listener.fds, {})) listener.acceptor->guard(std::move(fd));
      }
      while (std::optional<transport::Accepted> accepted = listener.acceptor->admit()) {
        OpenSession* found = session_for(listener, accepted->hello);
        if (found == nullptr) continue;
        if (accepted->hello.purpose == kLobbyPurpose) {
          found->lobby.admit(std::move(*accepted), listener.port != 0);
        } else {
          found->session.admit(std::move(*accepted), listener.port != 0);
        }
      }
      for (OpenSession& one : open_sessions) {
        if (!listener.refusal.empty() && one.listing.uses(listener))
          one.session.on_refusal(listener.refusal);
      }
    } catch (const Error& error) {
      release_reserved_descriptors();
      for (OpenSession& open_session : open_sessions) {
        if (open_session.listing.uses(listener)) open_session.session.on_own_error(error);
      }
    }
  }
};

struct Shared {
  std::mutex mutex;
  std::unique_ptr<Server> server;  // While its thread runs.
};

void serve(Shared& own) {
  pthread_setname_np(pthread_self(), "accl-bootstrap");
  std::unique_lock lock(own.mutex);
  try {
    for (Server& server = *own.server;;) {
      server.advance();
      if (server.open_sessions.empty() && server.listings.empty()) break;
      const auto tick = server.open_sessions.empty() ? kIdleTick : kBusyTick;
      lock.unlock();
      server.poller.poll(tick);
      lock.lock();
    }
  } catch (const std::exception& error) {
    log_warning(concat("a group's rendezvous server has failed: ", error.what()));
  }
  own.server.reset();
}

template <typename Action>
auto with_server(const Action& action) {
  auto& own = per_process<Shared>();
  const std::scoped_lock lock(own.mutex);
  if (!own.server) {
    auto made = std::make_unique<Server>();
    thread_without_signals([&own] { serve(own); }).detach();
    own.server = std::move(made);
  }
  // The thread goes on only once the lock is free.
  transport::wake(own.server->poller.waker());
  return action(*own.server);
}

std::vector<Fd> listen_by_name(std::uint64_t name) {
  std::vector<Fd> fds;
  if (Fd fd = listen_locally(name, transport::Framing::kStream)) fds.push_back(std::move(fd));
  return fds;
}

}  // namespace

std::uint64_t open(const Token& token) {
  return with_server([&](Server& server) {
    const std::string key = concat("unix ", network_namespace());
    std::shared_ptr<Listener> listener = server.find(key);
    if (!listener) {
      const std::uint64_t name = Token::random().words[0];
      std::vector<Fd> fds = listen_by_name(name);
      require(!fds.empty(), "a random socket name is free");
      listener = server.add({.key = key, .name = name, .fds = std::move(fds)});
    }
    server.listings[token.words] = {listener};
    return listener->name;
  });
}

std::uint16_t add_port(const Token& token, std::span<const transport::Address> addresses) {
  const transport::Trust trust = trust_for_rendezvous();
  return with_server([&](Server& server) {
    const auto listed = server.listings.find(token.words);
    const auto begun = std::ranges::find(server.open_sessions, token, &OpenSession::token);
    if (listed == server.listings.end() && begun == server.open_sessions.end()) {
      fail(ErrorCode::kInvalidArgument,
           "the id was not made in this process, or its group's start-up is over");
    }
    Listing& listing = listed != server.listings.end() ? listed->second : begun->listing;
    listing.trust = trust;
    std::shared_ptr<Listener>& tcp = listing.tcp;
    // Taking another port of the range could push a rank onto the one that is kept for sessions.
    const auto range = port_range_setting("ACCL_PORT_RANGE");
    if (!tcp && range) tcp = server.listen(addresses, range->first);
    if (!tcp) tcp = server.listen(addresses, 0);
    return tcp->port;
  });
}

void entrust(const Token& token, const transport::Trust& trust) {
  auto& own = per_process<Shared>();
  const std::scoped_lock lock(own.mutex);
  if (!own.server) return;
  const auto listed = own.server->listings.find(token.words);
  if (listed != own.server->listings.end()) listed->second.trust = trust;
  for (OpenSession& one : own.server->open_sessions) {
    if (one.token == token) one.listing.trust = trust;
  }
}

void cancel(const Token& token) {
  with_server([&](Server& server) { server.listings.erase(token.words); });
}

bool open_at(const BootstrapId& bootstrap_id, std::span<const transport::Address> addresses,
             const transport::Trust& trust) {
  return with_server([&](Server& server) {
    std::vector<Fd> fds = listen_by_name(bootstrap_id.socket_name());
    if (fds.empty()) return true;
    const std::shared_ptr<Listener> tcp =
        bootstrap_id.port == 0 ? nullptr : server.listen(addresses, bootstrap_id.port);
    if (bootstrap_id.port != 0 && !tcp) return false;
    server.listings[bootstrap_id.token.words] = {server.add({.fds = std::move(fds)}), tcp, trust};
    return true;
  });
}

}  // namespace accl::runtime::server
