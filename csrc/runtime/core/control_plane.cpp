#include "runtime/core/control_plane.h"

#include <utility>

namespace accl::runtime {

void ControlPlane::send_note(int peer, const WireWriter& note) const {
  messenger_.send_control(members_.info(peer).worker, members_.id(), note.bytes());
}

void ControlPlane::broadcast(const WireWriter& note,
                             const std::function<bool(int)>& connects_to) const {
  for (int rank = 0; rank < members_.size(); ++rank) {
    if (rank == members_.rank() || members_.has_departed(rank)) continue;
    if (is_connected(rank) || (connects_to && connects_to(rank))) send_note(rank, note);
  }
}

bool ControlPlane::may_have_closed(int rank) const {
  return members_.has_departed(rank) && !members_.departures().at(rank).loss.empty() &&
         !members_.is_local(rank) &&
         !messenger_.has_heard(members_.id(), members_.info(rank).worker);
}

std::optional<Clock::time_point> ControlPlane::silent_since(int rank) const {
  const auto found = asked_.find(rank);
  return found == asked_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<int> ControlPlane::unreachable() const {
  constexpr auto kAnswerTime = std::chrono::milliseconds(500);
  constexpr std::size_t kMostListed = 256;  // So that the list fits in a note.
  std::vector<int> ranks;
  for (const auto& [rank, since] : asked_) {
    if (Clock::now() - since > kAnswerTime && ranks.size() < kMostListed) ranks.push_back(rank);
  }
  return ranks;
}

void ControlPlane::tick(Clock::time_point now) {
  if (now - std::exchange(last_tick_, now) <= kStopGap) return;
  woke_ = now;
  asked_.clear();
}

}  // namespace accl::runtime
