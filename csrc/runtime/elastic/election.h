#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/elastic/shrink_mailbox.h"

namespace accl::runtime {

// One rank's part in deciding who stays in a shrunk group. It is the engine's.
//
// Ranks bid to the leader of the highest ballot that they have heard of, and go to a higher one
// when that leader is lost. A leader decides once each rank has either bid or is lost, and at most
// once. A rank takes a decision only from its present leader, and a leader takes one that any rank
// has already taken. So a leader that dies, or wakes too late, cannot divide the ranks.
class Election {
 public:
  struct Rules {
    Proposal proposal;
    int min_size = 0;
    Clock::duration patience{};  // For silent ranks, and those that the group's error blames.
    Clock::duration timeout{};   // For other ranks that have yet to make the call.
  };

  Election(const Membership& members, ControlPlane& control, const GroupStatus& status,
           ShrinkMailbox& mailbox, Rules rules);

  // The ballot in which this rank is to bid.
  std::uint32_t ballot() const { return ballot_; }
  // To be called once this rank has opened that ballot's group, on the worker that `info` names.
  void bid(const PeerInfo& info);
  // Returns the decision, if there is one yet. Throws if there is to be none.
  std::optional<Decision> step();

 private:
  enum class Fate : std::uint8_t { kAwaited, kBidding, kExcluded, kGone, kSilent, kAbsent };

  int leader_of(std::uint32_t ballot) const;
  const ShrinkMailbox::Heard& heard(int rank) const;
  Fate fate_of(int rank) const;
  bool is_out(int rank) const { return fate_of(rank) > Fate::kBidding; }
  bool choose_ballot();
  void poll_ranks();
  void check_lists();
  std::optional<Decision> follow();
  std::optional<Decision> lead();
  Bid own_bid() const;
  std::vector<int> find_cut_off(std::vector<int> members) const;
  void check_enough(const std::vector<int>& members, const std::vector<int>& missing);
  std::string describe_missing(const std::vector<int>& missing) const;
  [[noreturn]] void refuse(const Error& error);

  const Membership& members_;
  ControlPlane& control_;
  const GroupStatus& status_;
  ShrinkMailbox& mailbox_;
  Rules rules_;
  std::vector<int> blamed_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point now_;
  Clock::time_point next_poll_;
  std::optional<Clock::time_point> differing_since_;
  std::optional<Clock::time_point> divided_since_;
  int reach_ = 1;
  std::uint32_t ballot_ = 0;
  std::optional<PeerInfo> info_;  // Once it has bid.
};

}  // namespace accl::runtime
