#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <string>

#include "base/fd.h"
#include "runtime/core/control_plane.h"

namespace accl::runtime {

class Monitor;

// Answers `accl top`, on a Unix socket that admits only this user. A client sends one byte, and
// gets this rank's record as a line of JSON. If the byte is kWholeJob, the records of the ranks on
// other hosts follow as they come. Only the engine uses it, and it does nothing until asked.
class StatusServer {
 public:
  // `accl top` looks for sockets whose names start with these 32 bits.
  static constexpr std::uint64_t kNamePrefix = 0xacc1'70b0'0000'0000;
  static constexpr char kWholeJob = 'j';

  explicit StatusServer(Monitor& monitor);

  void tick(Clock::time_point now);
  void on_note(Note kind, const Membership& members, const ControlPlane& control, int from,
               WireReader& reader);

 private:
  struct Client {
    Fd socket;
    Clock::time_point deadline;
    char wish = 0;  // Zero until it has come.
    std::string unsent;
  };

  void accept_clients(Clock::time_point now);
  // Returns whether to keep the client.
  bool serve(Client& client, Clock::time_point now);
  void ask_other_hosts();

  Monitor& monitor_;
  Fd listener_;
  std::list<Client> clients_;
  // The part of each record that has come. A rank that has yet to answer is not asked again.
  struct Awaited {
    std::uint64_t group = 0;
    std::string record;
  };
  std::map<transport::PeerId, Awaited> awaited_;
};

}  // namespace accl::runtime
