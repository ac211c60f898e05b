// A rank's side of the rendezvous.

#include <sys/socket.h>

#include <algorithm>
#include <list>
#include <optional>
#include <tuple>
#include <utility>

#include "base/log.h"
#include "runtime/bootstrap/lobby.h"
#include "runtime/bootstrap/roster.h"
#include "transport/socket/dialer.h"
#include "transport/socket/local_socket.h"
#include "transport/socket/openssl.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kMostRosterBytes = 64 * kMiB;
constexpr auto kLongestWait = std::chrono::milliseconds(20);
constexpr auto kRedialAfter = std::chrono::milliseconds(1500);
// For a rendezvous server that is known to have been open: only a full queue, or a network that is
// coming up or resetting connections, is worth a retry.
constexpr auto kRetryTime = std::chrono::milliseconds(500);
// The rendezvous server keeps the time, and names who is missing. This lets its word arrive.
constexpr auto kVerdictTime = std::chrono::milliseconds(3000);
constexpr std::string_view kIgnoredHint =
    "what listens there hangs up without a word: an ACCL older than protocol 8, another service, "
    "or a forwarded port with nothing behind it yet";

std::vector<transport::Route> routes_to(const BootstrapId& bootstrap_id) {
  const auto& [host, advertised] = std::tie(bootstrap_id.host, bootstrap_id.advertised);
  std::vector<transport::Route> routes =
      transport::plan_routes(transport::InterfaceFilter(bootstrap_id.for_gloo).usable(),
                             host.empty() ? bootstrap_id.addresses : transport::resolve(host));
  if (!advertised) return routes;
  if (host.empty()) {
    routes.insert(routes.begin(), {.to = advertised->address, .port = advertised->port});
    return routes;
  }
  for (transport::Route route : std::vector(routes)) {
    route.port = advertised->port;
    routes.push_back(route);
  }
  return routes;
}

class Visit {
 public:
  Visit(BootstrapId bootstrap_id, Config config, const transport::Trust& trust,
        std::uint32_t purpose = 0)
      : bootstrap_id_(std::move(bootstrap_id)),
        config_(std::move(config)),
        trust_(trust.insisting()),
        deadline_(Clock::now() + config_.timeout) {
    hello_.purpose = purpose;
  }

  // Returns the answer to one request. The connection lasts as long as this object.
  std::vector<std::byte> ask(const WireWriter& request) {
    for (;; kept_.reset()) {
      kept_ = call();
      if (!std::exchange(has_come_, true)) deadline_ += kVerdictTime;
      RecordReader answer(kMostRosterBytes);
      if (exchange(*kept_, make_record(request).bytes(), answer)) {
        return {answer.record().begin(), answer.record().end()};
      }
    }
  }

  std::vector<PeerInfo> make(Entry entry, const Prepare& prepare) {
    for (std::unique_ptr<transport::Socket> socket;;) {
      if (!socket) socket = call();
      if (!std::exchange(has_come_, true)) deadline_ += kVerdictTime;
      RecordReader answer(kMostRosterBytes);
      if (!exchange(*socket, make_record(entry.write()).bytes(), answer)) {
        socket.reset();
        continue;
      }
      const std::optional<Terms> terms = entry.failure ? std::nullopt : read_terms(answer.record());
      if (!terms) return read_roster(answer.record(), entry.size);
      try {
        entry.info = prepare(*terms);
        entry.ready_for = *terms;
      } catch (const Error& error) {
        entry.failure = error;
      }
    }
  }

 private:
  // Returns false if the connection was reset. The rendezvous server then waits for another call.
  bool exchange(transport::Socket& socket, std::span<const std::byte> rest, RecordReader& answer) {
    for (;; pause()) {
      try {
        rest = rest.subspan(transport::send_some(socket, rest));
        if (answer.read(socket)) return true;
      } catch (const Error& error) {
        if (error.code() == ErrorCode::kPeerLost && error.what() != transport::kClosedByPeer &&
            Clock::now() < deadline_) {
          return false;
        }
        fail_for(blamed_, ErrorCode::kPeerLost, leader_, " has died or given up (", error.what(),
                 ")");
      }
      if (Clock::now() > deadline_) {
        fail_for(blamed_, ErrorCode::kTimeout, leader_, " has stopped answering");
      }
    }
  }

  void pause() {
    poller_.poll(kLongestWait);
    if (config_.interrupt) config_.interrupt();
  }

  bool is_port_open() {
    std::list<transport::Socket> probes;
    for (const transport::Route& route : routes_to(bootstrap_id_)) {
      if (Fd fd =
              transport::connect_on_tcp(route, route.port != 0 ? route.port : bootstrap_id_.port)) {
        probes.emplace_back(poller_, std::move(fd));
      }
    }
    const auto is_connected = [](const transport::Socket& probe) {
      sockaddr_storage far{};
      socklen_t size = sizeof far;
      return getpeername(probe.fd(), reinterpret_cast<sockaddr*>(&far), &size) == 0;
    };
    for (const auto end = Clock::now() + kRedialAfter; !probes.empty() && Clock::now() < end;) {
      pause();
      if (std::ranges::any_of(probes, is_connected)) return true;
      probes.remove_if([](const transport::Socket& probe) { return probe.hung_up; });
    }
    return false;
  }

  // A derived id's rendezvous may yet open on this host, where it needs no OpenSSL. Only a port
  // that stays open with no Unix socket beside it shows that it is elsewhere.
  void require_openssl() {
    try {
      transport::openssl::library();
    } catch (const Error& error) {
      if (!bootstrap_id_.derived) throw;
      const Clock::time_point now = Clock::now();
      port_open_since_ =
          is_port_open() ? std::optional(port_open_since_.value_or(now)) : std::nullopt;
      if (now - port_open_since_.value_or(now) > kRedialAfter) throw;
      fail(ErrorCode::kPeerLost, "it is not listening on this host, which ", error.what());
    }
  }

  std::unique_ptr<transport::Socket> dial() {
    std::optional<transport::Dialer> dialer;
    was_refused_ = true;
    if (Fd local = connect_locally(bootstrap_id_.socket_name(), transport::Framing::kStream)) {
      dialer.emplace(poller_, std::move(local), hello_);
    } else if (bootstrap_id_.port == 0) {
      fail(ErrorCode::kPeerLost, "it is not listening on this host");
    } else {
      require_openssl();
      dialer.emplace(poller_, routes_to(bootstrap_id_), bootstrap_id_.port,
                     transport::Credentials{.token = hello_.token,
                                            .sender = hello_.sender,
                                            .purpose = hello_.purpose,
                                            .trust = trust_});
    }
    for (;; pause()) {
      try {
        if (auto socket = dialer->progress()) return socket;
        // A route that swallows packets must not keep us from trying again one that was too early.
        if ((bootstrap_id_.derived || has_come_ || dialer->refused() ||
             dialer->was_turned_away()) &&
            dialer->silence() > kRedialAfter) {
          dialer->give_up();
        }
        if (Clock::now() > deadline_) fail(ErrorCode::kTimeout, dialer->report());
      } catch (const Error&) {
        was_refused_ = dialer->refused();
        was_ignored_ |= dialer->was_ignored();
        throw;
      }
    }
  }

  std::unique_ptr<transport::Socket> call() {
    const bool may_be_early = bootstrap_id_.derived && !has_come_;
    const Clock::time_point warn_at = Clock::now() + kVerdictTime;
    std::optional<Clock::time_point> give_up;
    for (;; pause()) {
      try {
        return dial();
      } catch (const Error& error) {
        if (is_lack_of_descriptors(error) || error.code() == ErrorCode::kInvalidArgument) throw;
        if (error.code() == ErrorCode::kUnsupported) {
          throw error.reworded(concat("this host ", error.what()));
        }
        // A proof that was damaged on its way gets the same answer, but not twice.
        if (error.code() == ErrorCode::kMismatch && ++mismatches_ > 1) {
          fail(ErrorCode::kMismatch, leader_, " has refused this rank (", error.what(), ")");
        }
        const Clock::time_point now = Clock::now();
        if (!give_up || may_be_early || (has_come_ && !was_refused_)) give_up = now + kRetryTime;
        if (was_ignored_ && now > warn_at) {
          log_warning_once(concat("cannot reach ", leader_, " yet; ", kIgnoredHint));
        }
        if (error.code() != ErrorCode::kTimeout && now < std::min(*give_up, deadline_)) continue;
        if (has_come_) {
          fail_for(blamed_, error.code(), leader_, " has died or given up (", error.what(), ")");
        }
        fail_for(blamed_, bootstrap_id_.derived ? ErrorCode::kTimeout : error.code(),
                 "cannot reach ", leader_, " (", error.what(),
                 was_ignored_ ? concat("; ", kIgnoredHint) : "",
                 "). It has died or not started, or the group has already formed",
                 bootstrap_id_.port == 0
                     ? ""
                     : "; or the network is at fault: see NCCL_SOCKET_IFNAME and ACCL_PORT_RANGE");
      }
    }
  }

  const BootstrapId bootstrap_id_;
  const Config config_;
  // The ranks' tokens cross its connections, so those are encrypted whatever the settings.
  const transport::Trust trust_;
  const std::string leader_ = bootstrap_id_.is_rank_0s
                                  ? concat("rank ", shown_rank(config_.global_ranks, 0))
                                  : "the process that made the id";
  const std::vector<int> blamed_ = bootstrap_id_.is_rank_0s ? std::vector{0} : std::vector<int>();
  transport::Hello hello_{.token = bootstrap_id_.token, .sender = Token::random().words[0]};
  Clock::time_point deadline_;
  transport::Poller poller_;
  std::unique_ptr<transport::Socket> kept_;
  std::optional<Clock::time_point> port_open_since_;
  bool has_come_ = false;
  bool was_refused_ = false;
  bool was_ignored_ = false;
  int mismatches_ = 0;
};

}  // namespace

std::vector<PeerInfo> visit(const BootstrapId& bootstrap_id, Entry entry, const Config& config,
                            const transport::Trust& trust, const Prepare& prepare) {
  return Visit(bootstrap_id, config, trust).make(std::move(entry), prepare);
}

LobbyAnswer call_lobby(const BootstrapId& bootstrap_id, const transport::Trust& trust,
                       const LobbyRequest& request, const std::function<void()>& interrupt) {
  // A short wait for newcomers must not cut the call itself short.
  const Config config{.timeout = std::max(request.wait, kVerdictTime), .interrupt = interrupt};
  BootstrapId anyones = bootstrap_id;
  anyones.is_rank_0s = false;
  const auto visit = std::make_shared<Visit>(std::move(anyones), config, trust, kLobbyPurpose);
  return {visit->ask(request.write()), visit};
}

}  // namespace accl::runtime
