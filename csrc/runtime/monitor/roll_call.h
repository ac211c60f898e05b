#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "base/numbers.h"
#include "runtime/monitor/standing.h"

namespace accl::runtime {

class Group;

// Gets a dump its verdict, whether or not this rank is in a call. Unlike Health, it looks at
// transfers and at the ranks' other groups, and it never fails a group.
//
// Rank 0 calls the roll for all who ask, so a signal to every rank costs no more connections than a
// signal to one. If it is silent the last rank does, and then the asker itself.
class RollCall {
 public:
  explicit RollCall(Group& group) : group_(group) {}

  void ask();
  bool is_asking() const { return caller_.has_value(); }
  const std::string& verdict() const { return verdict_; }

  static bool owns(std::span<const std::byte> note);
  void on_note(int from, std::span<const std::byte> note);
  void tick(Clock::time_point now);

 private:
  // Health's notes start with small numbers.
  // NOLINTNEXTLINE(performance-enum-size): as it travels.
  enum class Note : std::uint32_t { kAsk = 0x100, kCall, kStanding, kVerdict };
  struct Round {
    Clock::time_point started;
    std::map<int, Standing> standings;
    std::set<int> askers;
  };

  void send(int rank, Note kind, const WireWriter& body = {});
  void ask(int caller);
  void open_round(int asker);
  void take(int from, WireReader& reader);
  void close_round();

  Group& group_;
  std::optional<int> caller_;
  Clock::time_point asked_;
  std::string verdict_;

  std::uint32_t rounds_ = 0;
  std::optional<Round> round_;
};

}  // namespace accl::runtime
