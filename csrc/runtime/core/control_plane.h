#pragma once

#include <map>
#include <optional>
#include <vector>

#include "base/wire.h"
#include "runtime/core/membership.h"
#include "transport/core/messenger.h"

namespace accl::runtime {

// The control messages that the ranks of a group send each other.
enum class Note : std::uint8_t {
  kFailure,  // The group has failed.
  kTrouble,  // Another of the sender's groups has failed.
  kDeath,
  kCount,  // What the sender's all_to_all has for the receiver.
  kPing,
  kPong,
  // See StatusQuery.
  kAsk,
  kProbe,
  kStatus,
  kFinding,
  kVerdict,
  // See StatusServer.
  kAskRecord,
  kRecordPiece,
  kGrow,  // See GrowMailbox.
  // See ShrinkMailbox.
  kShrinkPiece,
  kShrinkLastPiece,
};

inline WireWriter start_note(Note kind) {
  WireWriter writer;
  writer.put(static_cast<std::uint32_t>(kind));
  return writer;
}

inline Note read_kind(WireReader& reader) {
  return static_cast<Note>(reader.get_below(static_cast<std::size_t>(Note::kShrinkLastPiece) + 1));
}

// Short enough that a note has room for four, and for all the largest group's ranks twice.
inline std::string clipped(std::string_view text) { return shortened(text, 3 * kKiB); }

// Addresses a group's messages by rank, and knows which ranks answer. Only the engine uses it.
class ControlPlane {
 public:
  // Ticks this far apart mean that the process was stopped.
  static constexpr auto kStopGap = std::chrono::seconds(1);

  ControlPlane(const Membership& members, transport::Messenger& messenger)
      : members_(members), messenger_(messenger) {}

  transport::Messenger& messenger() const { return messenger_; }
  transport::Request request(int peer, transport::Channel channel, std::uint64_t tag) const {
    return {.peer = peer == kAnySource ? transport::kAnyPeer : members_.info(peer).worker,
            .group = members_.id(),
            .channel = channel,
            .tag = tag,
            .takes_any_label = channel == transport::Channel::kPlan};
  }

  void send_note(int peer, const WireWriter& note) const;
  // To each other rank that is still there, and is connected or passes `connects_to`.
  void broadcast(const WireWriter& note, const std::function<bool(int)>& connects_to = {}) const;
  bool is_connected(int rank) const { return messenger_.knows(members_.info(rank).worker); }
  // Whether a rank that seems lost may have left in good order, with no link to say so on.
  bool may_have_closed(int rank) const;

  // Call it before a note that wants an answer. It returns false if one is still due: notes are
  // not lost, so asking a silent rank again would only fill its buffers.
  bool expect_answer(int rank, Clock::time_point now) { return asked_.emplace(rank, now).second; }
  // Any note counts as the answer.
  void on_heard(int rank) { asked_.erase(rank); }
  std::optional<Clock::time_point> silent_since(int rank) const;
  // The ranks whose answer is overdue, in order.
  std::vector<int> unreachable() const;

  // If this process was itself stopped, its peers are not to blame for the time that passed.
  void tick(Clock::time_point now);
  // When it last ran again after that.
  Clock::time_point woke() const { return woke_; }

 private:
  const Membership& members_;
  transport::Messenger& messenger_;
  std::map<int, Clock::time_point> asked_;
  Clock::time_point last_tick_ = Clock::now();
  Clock::time_point woke_;
};

}  // namespace accl::runtime
