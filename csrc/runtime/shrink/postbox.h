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
#include "runtime/card.h"

namespace accl::runtime {

class Group;

// Which shrink of a group a note is about.
struct Motion {
  bool exact = false;         // Otherwise whoever is lost is left out.
  std::vector<int> excluded;  // Sorted.
  std::uint32_t number = 0;   // How many groups the same request has made before.

  bool operator==(const Motion&) const = default;
  bool excludes(int rank) const;
};

// A rank that is in a shrink. It has opened the group that this ballot's leader would form.
struct Bid {
  Motion motion;
  std::uint32_t ballot = 0;  // Its leader is this number modulo the group's size.
  Card card;
  std::vector<int> unreachable;  // The ranks that this one has lost, or cannot get an answer from.
};

struct Decision {
  Motion motion;
  std::uint32_t ballot = 0;
  std::vector<int> members;
  std::vector<Card> cards;
};

// Carries and keeps a group's notes about shrinking, also after the group has failed. It answers
// while the program is busy elsewhere, which tells a late rank from a lost one, and after this
// rank's shrink has returned, for ranks that missed the decision. All but news() is the driver's.
class Postbox {
 public:
  struct Heard {
    std::optional<Clock::time_point> answered;
    std::optional<Clock::time_point> unanswered_since;
    std::optional<Bid> bid;
    std::optional<std::uint32_t> decided;  // The ballot of a decision that it has passed on.
    std::optional<Error> refusal;
  };

  explicit Postbox(Group& group) : group_(group) {}

  static bool takes(std::span<const std::byte> note);
  // Throws the error that is to fail the group.
  void on_note(int from, std::span<const std::byte> note);
  void tick(Clock::time_point now);
  const std::atomic<bool>& news() const { return news_; }

  // Starts this rank's part in a shrink, and numbers the motion.
  Motion open(Motion motion);
  void close();
  // Ends the shrink that is open, if there is one.
  void abort(const Error& error);
  void bid(Bid bid) { bid_ = std::move(bid); }
  void clear_news() { news_ = false; }

  // Sends our bid, and has the rank answer with its own.
  void ask(int rank, Clock::time_point now);
  void tell(std::span<const int> ranks, const Decision& decision);
  void refuse(int rank, const Motion& motion, const Error& error);
  // Keeps the decision. If the group has failed, the ranks that it leaves out are told so.
  void adopt(const Decision& decision, bool as_leader);

  const std::map<int, Heard>& heard() const { return heard_; }
  const Decision& decision_of(std::uint32_t ballot) const { return offers_.at(ballot); }
  // Set once the survivors have gone on without this rank.
  const std::optional<Error>& left_out() const { return left_out_; }
  // Set once the open shrink must end: for that reason, or by abort().
  const std::optional<Error>& ending() const { return left_out_ ? left_out_ : aborted_; }
  // When this process last ran again after being stopped.
  Clock::time_point woke() const { return woke_; }
  // Whether the rank cannot have gone on without us before it went: it was on this host, where no
  // network can fail, and we were running at the time.
  bool saw_it_go(int rank) const;

  std::function<void()> on_tick;

 private:
  enum class Note : std::uint8_t { kAsk, kAnswer, kDecision, kRefusal, kLeftOut };

  static WireWriter start(Note kind);
  void send(int rank, const WireWriter& note);
  void send_bid(int rank, Note kind);
  void tell_left_out(int rank);
  void read(int from, WireReader& reader);
  void answer(int from, const std::optional<Bid>& theirs);

  Group& group_;
  std::atomic<bool> news_{false};
  std::map<int, std::vector<std::byte>> pieces_;

  std::optional<Motion> motion_;
  std::optional<Error> aborted_;
  std::optional<Bid> bid_;
  std::map<int, Heard> heard_;
  std::map<std::uint32_t, Decision> offers_;

  std::vector<Decision> decisions_;  // The latest for each request.
  std::set<int> dropped_;
  std::optional<Error> left_out_;

  Clock::time_point last_tick_ = Clock::now();
  Clock::time_point woke_;
  std::map<int, bool> witnessed_;
};

}  // namespace accl::runtime
