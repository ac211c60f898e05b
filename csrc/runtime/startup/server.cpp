#include "runtime/startup/server.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "base/host.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/thread.h"
#include "runtime/startup/meeting.h"
#include "transport/local_socket.h"

namespace accl::runtime::server {
namespace {

constexpr auto kBusyTick = std::chrono::milliseconds(50);
constexpr auto kIdleTick = std::chrono::milliseconds(1000);

// Listening sockets for one Unix name, or one port.
struct Listener {
  std::string key;  // Meetings that want the same sockets have the same.
  std::uint64_t name = 0;
  std::uint16_t port = 0;
  std::vector<Fd> fds;  // Until the thread takes them: only it may touch what its poller watches.
  std::optional<transport::Doorman> doorman;
};

struct Booking {
  std::shared_ptr<Listener> local;
  std::shared_ptr<Listener> tcp;

  bool uses(const Listener& listener) const {
    return local.get() == &listener || tcp.get() == &listener;
  }
};

struct Session {
  Token token;
  Booking booking;
  Meeting meeting;
};

class Server {
 public:
  transport::Poller poller;
  std::list<std::shared_ptr<Listener>> listeners;
  std::map<decltype(Token::words), Booking> bookings;  // Those that no rank has come to.
  std::list<Session> sessions;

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
    for (const transport::Address& address : addresses) key += " " + address.text();
    if (std::shared_ptr<Listener> known = find(key)) return known;
    transport::TcpListener made = transport::listen_on_tcp(addresses, port);
    return made.fds.empty() ? nullptr
                            : add({.key = key, .port = made.port, .fds = std::move(made.fds)});
  }

  void advance() {
    for (const std::shared_ptr<Listener>& listener : listeners) admit(*listener);
    for (Session& session : sessions) {
      while (session.meeting.advance()) {
        session.booking.local.reset();
        if (session.meeting.stage() != Meeting::Stage::kAnsweringOthers)
          session.booking.tcp.reset();
        close_unused();
      }
    }
    sessions.remove_if(
        [](const Session& one) { return one.meeting.stage() == Meeting::Stage::kOver; });
    close_unused();
  }

 private:
  void close_unused() {
    listeners.remove_if([](const auto& listener) { return listener.use_count() == 1; });
  }

  // The meeting that takes this caller, if any. The first caller starts it.
  Meeting* meeting_for(const Listener& listener, const transport::Hello& hello) {
    const auto booked = bookings.find(hello.token.words);
    if (booked != bookings.end() && booked->second.uses(listener)) {
      sessions.push_back({hello.token, std::move(booked->second)});
      bookings.erase(booked);
    }
    const auto found = std::ranges::find_if(sessions, [&](const Session& one) {
      return one.token == hello.token && one.booking.uses(listener) &&
             one.meeting.takes(hello, listener.port != 0);
    });
    return found == sessions.end() ? nullptr : &found->meeting;
  }

  void admit(Listener& listener) {
    try {
      if (!listener.doorman) {
        listener.doorman.emplace(poller, [this, &listener](const transport::Hello& hello) {
          return meeting_for(listener, hello) != nullptr;
        });
        for (Fd& fd : std::exchange(listener.fds, {})) listener.doorman->guard(std::move(fd));
      }
      while (std::optional<transport::Doorman::Guest> guest = listener.doorman->admit()) {
        if (Meeting* meeting = meeting_for(listener, guest->hello))
          meeting->admit(std::move(*guest), listener.port != 0);
      }
    } catch (const Error& error) {
      release_reserved_descriptors();
      const Error blamed(error.code(), concat("rank 0 (host ", host_name(), ") ", error.what()),
                         {0});
      for (Session& session : sessions) {
        if (session.booking.uses(listener)) session.meeting.on_error(blamed);
      }
    }
  }
};

struct Shared {
  std::uint32_t generation = fork_generation();
  std::mutex mutex;
  std::unique_ptr<Server> server;  // While its thread runs.
};

// Leaked, because the thread may run while the process exits. A forked child starts afresh.
Shared& shared() {
  static std::atomic<Shared*> latest = nullptr;
  Shared* known = latest;
  if (known != nullptr && known->generation == fork_generation()) return *known;
  auto fresh = std::make_unique<Shared>();
  return latest.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

void serve(Shared& own) {
  pthread_setname_np(pthread_self(), "accl-meeting");
  std::unique_lock lock(own.mutex);
  try {
    for (Server& server = *own.server;;) {
      server.advance();
      if (server.sessions.empty() && server.bookings.empty()) break;
      const auto tick = server.sessions.empty() ? kIdleTick : kBusyTick;
      lock.unlock();
      server.poller.poll(tick);
      lock.lock();
    }
  } catch (const std::exception& error) {
    log_warning(concat("a group's meeting point has failed: ", error.what()));
  }
  own.server.reset();
}

template <typename Action>
auto with_server(const Action& action) {
  Shared& own = shared();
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
    server.bookings[token.words] = {listener};
    return listener->name;
  });
}

std::uint16_t add_port(const Token& token, std::span<const transport::Address> addresses) {
  return with_server([&](Server& server) {
    const auto booked = server.bookings.find(token.words);
    const auto begun = std::ranges::find(server.sessions, token, &Session::token);
    if (booked == server.bookings.end() && begun == server.sessions.end()) {
      fail(ErrorCode::kInvalidArgument,
           "the id was not made in this process, or its group's start-up is over");
    }
    std::shared_ptr<Listener>& tcp =
        (booked != server.bookings.end() ? booked->second : begun->booking).tcp;
    // Taking another port of the range could push a rank onto the one that is kept for meetings.
    const auto range = port_range_setting("ACCL_PORT_RANGE");
    if (!tcp && range) tcp = server.listen(addresses, range->first);
    if (!tcp) tcp = server.listen(addresses, 0);
    return tcp->port;
  });
}

void cancel(const Token& token) {
  with_server([&](Server& server) { server.bookings.erase(token.words); });
}

bool open_at(const Invitation& invitation, std::span<const transport::Address> addresses) {
  return with_server([&](Server& server) {
    std::vector<Fd> fds = listen_by_name(invitation.socket_name());
    if (fds.empty()) return true;
    const std::shared_ptr<Listener> tcp =
        invitation.port == 0 ? nullptr : server.listen(addresses, invitation.port);
    if (invitation.port != 0 && !tcp) return false;
    server.bookings[invitation.token.words] = {server.add({.fds = std::move(fds)}), tcp};
    return true;
  });
}

}  // namespace accl::runtime::server
