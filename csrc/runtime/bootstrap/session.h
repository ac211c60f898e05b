#pragma once

#include <list>
#include <memory>
#include <optional>

#include "runtime/bootstrap/roster.h"
#include "transport/socket/handshake.h"

namespace accl::runtime {

// The rendezvous server's side of one group's rendezvous. No method blocks.
class Session {
 public:
  // The name and the port are freed before the keeper hears, for a group that follows at once. It
  // hears last, because its process, and the session with it, may then end.
  enum class Stage : std::uint8_t {
    kGathering,
    kAnsweringOthers,  // Needs its port only, for those whose connection is reset.
    kAnsweringKeeper,  // Needs no listener.
    kOver
  };

  Stage stage() const { return stage_; }
  bool takes(const transport::Hello& hello, bool is_remote) const;
  void admit(transport::Accepted accepted, bool is_remote);
  void on_error(const Error& error) { roster_.on_error(error); }
  // For a lack of this process's own.
  void on_own_error(const Error& error);
  void on_refusal(std::string text) { roster_.on_refusal(std::move(text)); }
  // Does what it can in its stage, and returns whether it has gone on to the next.
  bool advance();

 private:
  struct Client {
    std::uint64_t number = 0;  // Its own choice, by which it is known if it must call again.
    bool is_remote = false;
    std::unique_ptr<transport::Socket> socket;  // Null after a reset.
    std::optional<RecordReader> reader;         // Until its entry is whole.
    std::optional<std::uint32_t> rank;
    std::size_t sent = 0;
    bool is_own = false;  // It is in this process.

    bool has_had(std::size_t bytes) const { return sent == bytes && socket->held() == 0; }
  };

  // The lowest rank that has come from this process, or else rank 0.
  std::uint32_t keeper() const { return own_rank_.value_or(0); }
  bool gather();
  bool answer();
  bool hear(Client& client);
  void send_terms(Client& client);
  bool deliver(Client& client);

  Stage stage_ = Stage::kGathering;
  Clock::time_point stage_began_;
  Clock::time_point last_work_;
  std::list<Client> clients_;
  std::optional<std::uint32_t> own_rank_;
  Roster roster_;
  std::optional<WireWriter> answer_;
};

}  // namespace accl::runtime
