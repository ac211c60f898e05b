#pragma once

#include <optional>
#include <set>

#include "base/wire.h"
#include "runtime/core/control_plane.h"

namespace accl::runtime {

// Tells the members of a group whether all of them saw its latest vote to grow succeed. A member
// that dies during the vote can leave some with the result and some without, and they must not go
// on in different groups. It answers after grow() has returned, and after the group has failed.
// Only the engine uses it.
class GrowMailbox {
 public:
  GrowMailbox(const Membership& members, const ControlPlane& control)
      : members_(members), control_(control) {}

  // Before each vote. No member can be two votes ahead, since each needs all of them.
  void open();
  void settle(bool has_seen_success);
  void ask_all();
  // After ask_all(): whether all members that are still there saw it succeed, once that is known.
  std::optional<bool> verdict() const;

  void on_note(int from, WireReader& reader);

 private:
  enum class Kind : std::uint8_t { kAsk, kYes, kNo };

  void send(int rank, Kind kind) const;

  const Membership& members_;
  const ControlPlane& control_;
  std::uint32_t number_ = 0;
  std::optional<Kind> own_;
  std::set<int> askers_;  // Until it is settled.
  std::set<int> agreeing_;
  bool is_denied_ = false;
};

}  // namespace accl::runtime
