#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/bootstrap/rendezvous.h"
#include "transport/socket/handshake.h"

// Newcomers wait in an id's lobby, at its rendezvous server, until a group admits them. Members and
// newcomers then go through an ordinary start-up, in a session that is opened for that attempt.
namespace accl::runtime {

// The Hello::purpose of a call to the lobby.
inline constexpr std::uint32_t kLobbyPurpose = 1;

// What all ranks need for one attempt to form a grown group.
struct Invitation {
  std::uint64_t attempt = 0;  // Random.
  std::chrono::milliseconds patience{};
  std::string name;
  std::vector<int> global_ranks;  // Of the grown group.
  std::vector<int> gpu_indices;   // Of its members, who come first.

  int members() const { return static_cast<int>(gpu_indices.size()); }
  int size() const { return static_cast<int>(global_ranks.size()); }

  static Invitation read(WireReader& reader);
  void write(WireWriter& writer) const;
};

// Every version starts it with the version.
struct LobbyRequest {
  enum class Kind : std::uint8_t {
    kJoin,   // From a newcomer. The answer is its rank and the invitation.
    kCount,  // The rest are from a member. The answer is how many wait.
    kAdmit,
    kClose,  // The group has grown.
  };

  Kind kind = Kind::kJoin;
  std::chrono::milliseconds wait{};
  std::string settings;
  std::uint32_t secret_checksum = 0;  // For callers on this host, which prove no secret.
  std::string process;                // As "host b, pid 911".
  // For kJoin. Zero leaves them to the group.
  int rank = 0;
  int size = 0;
  std::string failure;    // Why the newcomer cannot start.
  Invitation invitation;  // For kAdmit.

  // With this process's name. It has its settings too, unless there is a `failure`.
  static LobbyRequest make(const BootstrapId& bootstrap_id, const transport::Trust& trust,
                           Kind kind, std::chrono::milliseconds wait, std::string failure = {});
  static LobbyRequest read(WireReader& reader);
  WireWriter write() const;
};

struct LobbyAnswer {
  std::vector<std::byte> record;
  // The lobby takes its end for the caller's.
  std::shared_ptr<void> connection;

  // Throws the error that it holds, if any.
  WireReader read() const;
};

LobbyAnswer call_lobby(const BootstrapId& bootstrap_id, const transport::Trust& trust,
                       const LobbyRequest& request, const std::function<void()>& interrupt);

// What admits ranks to an attempt's session, and the id by which this process reaches it.
Token token_of_attempt(const Token& token, std::uint64_t attempt);
UniqueId id_of_attempt(BootstrapId bootstrap_id, std::uint64_t attempt);

// The rendezvous server's side. No method blocks.
class Lobby {
 public:
  // What it asks of the server.
  struct Sessions {
    std::function<void(std::uint64_t attempt)> open;
    std::function<void(std::uint64_t attempt, const Error&)> fail;
  };

  void admit(transport::Accepted accepted, bool is_remote);
  void advance(const Sessions& sessions);
  // The id has been used.
  bool is_closed() const { return is_closed_; }

 private:
  struct Client {
    std::uint64_t number = 0;  // Its own choice, by which it is known if it must call again.
    bool is_remote = false;
    std::unique_ptr<transport::Socket> socket;  // Null once the connection has ended.
    std::optional<RecordReader> reader;         // Until its request is whole.
    std::optional<LobbyRequest> request;
    Clock::time_point deadline;  // For its answer.
    Clock::time_point gone_at;   // Without a socket: when it counts as gone.
    bool was_reset = false;
    bool is_expected = false;  // A group may be counting on this newcomer.
    std::optional<WireWriter> answer;
    std::size_t sent = 0;
    std::uint64_t attempt = 0;  // Once it is admitted, as
    int rank = 0;               // this rank.
  };

  static void hear(Client& client, Clock::time_point now);
  static void deliver(Client& client, Clock::time_point now);
  static void hang_up(Client& client, const Error& error, Clock::time_point now);
  std::vector<Client*> newcomers();
  std::vector<Client*> screen(const LobbyRequest& member);
  void serve(Client& member, const Sessions& sessions, Clock::time_point now);
  static void invite(const Invitation& invitation, const std::vector<Client*>& waiting);
  void turn_away(Client& newcomer, const Error& error);
  void on_gone(const Client& client, const Sessions& sessions);

  std::list<Client> clients_;  // In the order in which they came.
  std::optional<Error> loss_;  // What became of an expected newcomer that no longer waits.
  bool is_closed_ = false;
};

}  // namespace accl::runtime
