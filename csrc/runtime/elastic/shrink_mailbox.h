#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "base/numbers.h"
#include "base/wire.h"
#include "runtime/core/control_plane.h"
#include "runtime/core/group_status.h"
#include "runtime/core/peer_info.h"

namespace accl::runtime {

// Which shrink of a group a note is about.
struct Proposal {
  bool exact = false;         // Otherwise whoever is lost is left out.
  std::vector<int> excluded;  // Sorted.
  std::uint32_t number = 0;   // How many groups the same request has made before.

  bool operator==(const Proposal&) const = default;
  bool excludes(int rank) const;
};

// A rank that is in a shrink. It has opened the group that this ballot's leader would form.
struct Bid {
  Proposal proposal;
  std::uint32_t ballot = 0;  // Its leader is this number modulo the group's size.
  PeerInfo info;
  std::vector<int> unreachable;  // The ranks that this one has lost, or cannot get an answer from.
};

struct Decision {
  Proposal proposal;
  std::uint32_t ballot = 0;
  std::vector<int> members;
  std::vector<PeerInfo> infos;
};

// Carries and keeps a group's notes about shrinking, also after the group has failed. It answers
// while the program is busy elsewhere, which tells a late rank from a lost one, and after this
// rank's shrink has returned, for ranks that missed the decision. All but news() is the engine's.
class ShrinkMailbox {
 public:
  struct Heard {
    std::optional<Clock::time_point> answered;
    std::optional<Bid> bid;
    std::optional<std::uint32_t> decided;  // The ballot of a decision that it has passed on.
    std::optional<Error> refusal;
  };

  ShrinkMailbox(const Membership& members, ControlPlane& control, const GroupStatus& status)
      : members_(members), control_(control), status_(status) {}

  // Throws the error that is to fail the group.
  void on_piece(int from, std::span<const std::byte> piece, bool is_last);
  void tick(Clock::time_point now);
  const std::atomic<bool>& news() const { return news_; }

  // Starts this rank's part in a shrink, and numbers the proposal.
  Proposal open(Proposal proposal);
  void close();
  // Ends the shrink that is open, if there is one.
  void abort(const Error& error);
  void bid(Bid bid) { bid_ = std::move(bid); }
  void clear_news() { news_ = false; }

  // Sends our bid, and has the rank answer with its own.
  void ask(int rank, Clock::time_point now);
  void tell(std::span<const int> ranks, const Decision& decision);
  void refuse(int rank, const Proposal& proposal, const Error& error);
  // Keeps the decision. If the group has failed, the ranks that it leaves out are told so.
  void adopt(const Decision& decision, bool as_leader);

  const std::map<int, Heard>& heard() const { return heard_; }
  const Decision& decision_of(std::uint32_t ballot) const { return offers_.at(ballot); }
  // Set once the survivors have gone on without this rank.
  const std::optional<Error>& left_out() const { return left_out_; }
  // Set once the open shrink must end: for that reason, or by abort().
  const std::optional<Error>& ending() const { return left_out_ ? left_out_ : aborted_; }
  // Whether the rank cannot have gone on without us before it went: it was on this host, where no
  // network can fail, and we were running at the time.
  bool saw_it_go(int rank) const;

  std::function<void()> on_tick;

 private:
  enum class Kind : std::uint8_t { kAsk, kAnswer, kDecision, kRefusal, kLeftOut };

  static WireWriter start(Kind kind);
  void send(int rank, const WireWriter& note);
  void send_bid(int rank, Kind kind);
  void tell_left_out(int rank);
  void read(int from, WireReader& reader);
  void answer(int from, const std::optional<Bid>& theirs);

  const Membership& members_;
  ControlPlane& control_;
  const GroupStatus& status_;
  std::atomic<bool> news_{false};
  std::map<int, std::vector<std::byte>> pieces_;

  std::optional<Proposal> proposal_;
  std::optional<Error> aborted_;
  std::optional<Bid> bid_;
  std::map<int, Heard> heard_;
  std::map<std::uint32_t, Decision> offers_;

  std::vector<Decision> decisions_;  // The latest for each request.
  std::set<int> dropped_;
  std::optional<Error> left_out_;

  std::map<int, bool> witnessed_;
};

}  // namespace accl::runtime
