#pragma once

#include <cstdint>
#include <vector>

#include "plan/topology.h"
#include "runtime/core/operation.h"
#include "runtime/core/shm_segment.h"
#include "runtime/exec/context.h"
#include "transport/core/messenger.h"

namespace accl::runtime {

// Whether hosts pass a tally for this call, because its own messages do not show enough.
bool passes_tally(const plan::Topology& topology, const Call& call);
// Those with which a host passes it: all others among a few, or else its parent and its children.
std::vector<int> tally_hosts(const plan::Topology& topology, int host);

// Finds out whether all ranks are making the same call, and sums their tallies.
//
// Inside a host, every rank reads every other's header. Between hosts a message's tag holds the
// signature, so a message from a different call never matches, and Watchdog explains the stall.
// Where a plan's own messages do not show enough, the hosts' first ranks pass the tally beside
// them. A few hosts each tell all the others, which takes no round trip. More pass it up and down a
// binary tree with two roots.
class Agreement {
 public:
  // Gives the collective its number.
  Agreement(ExecContext& context, Operation& operation, const Tally& own, bool between_hosts);

  // Returns whether anything moved. Marks the operation once ranks are known to disagree.
  bool advance();

  // Whether the call of that number resets this rank's signals as it begins.
  static bool renews_signals(std::uint64_t number);

  bool host_agrees() const { return stage_ > Stage::kReading; }
  bool reached() const { return stage_ == Stage::kReached; }
  bool agreed() const { return reached() && total_.balance == 0; }
  const Tally& total() const { return total_; }
  // The ranks of other hosts with which a tally is under way.
  std::vector<int> needed() const;
  Awaited awaited() const;

 private:
  enum class Stage : std::uint8_t { kReading, kFromBelow, kFromAbove, kToBelow, kReached };
  struct Edge {
    Tally sent;
    Tally received;
    transport::Request send;
    transport::Request receive;
  };

  void read_headers();
  void open_edges();
  void send(Edge& edge);
  void climb();
  void read_total();
  void post(std::array<CallHeader, 2>& headers);

  ExecContext& context_;
  Operation& operation_;
  const Call& call_;
  std::uint64_t number_;
  bool between_hosts_;
  Stage stage_ = Stage::kReading;
  bool disagrees_ = false;
  int next_local_ = 0;
  Tally total_;
  std::vector<Edge> edges_;  // To those above, then to the children.
  std::size_t above_ = 1;    // Among a few hosts, all count as above.
};

// The tag of one of a call's messages.
std::uint64_t message_tag(const Call& call, std::uint64_t number, std::uint32_t slice, int channel,
                          std::size_t bytes);

}  // namespace accl::runtime
